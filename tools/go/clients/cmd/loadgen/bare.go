package main

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

// A gRPC client spends more on a call than the proxy does on refusing it. On a small machine it would take the
// core of the proxy that it overloads, so these reads are written as bare HTTP/2 frames.
type bareReader struct {
	sync.Mutex
	in      *bufio.Reader
	out     *bufio.Writer
	framer  *http2.Framer
	block   bytes.Buffer
	encoder *hpack.Encoder
	request []byte
	nextID  uint32
	open    map[uint32]*bareCall
}

type bareCall struct {
	start time.Time
	reply []byte
}

const largestWindow = 1<<31 - 1

func dialBare() *bareReader {
	conn := must(net.Dial("tcp", *target))
	r := &bareReader{in: bufio.NewReaderSize(conn, 1<<18), out: bufio.NewWriterSize(conn, 1<<16), nextID: 1}
	r.framer, r.encoder, r.open = http2.NewFramer(r.out, r.in), hpack.NewEncoder(&r.block), map[uint32]*bareCall{}
	r.framer.ReadMetaHeaders = hpack.NewDecoder(4096, nil)
	message := must((&pb.RangeRequest{Key: []byte("/bench/read")}).Marshal())
	r.request = append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(message))), message...)
	must(io.WriteString(r.out, http2.ClientPreface))
	must(0, r.framer.WriteSettings())
	must(0, r.framer.WriteWindowUpdate(0, largestWindow-65535))
	return r
}

// start sends reads with the headers that grpc-go would send, whose timeout differs from call to call.
func (r *bareReader) start(count int) {
	r.Lock()
	defer r.Unlock()
	for range count {
		r.block.Reset()
		for _, field := range [][2]string{
			{":method", "POST"}, {":scheme", "http"}, {":path", "/etcdserverpb.KV/Range"}, {":authority", *target},
			{"content-type", "application/grpc"}, {"user-agent", "loadgen"}, {"te", "trailers"},
			{"grpc-timeout", fmt.Sprint(60_000_000-r.nextID%1000, "u")},
		} {
			must(0, r.encoder.WriteField(hpack.HeaderField{Name: field[0], Value: field[1]}))
		}
		headers := http2.HeadersFrameParam{StreamID: r.nextID, BlockFragment: r.block.Bytes(), EndHeaders: true}
		must(0, r.framer.WriteHeaders(headers))
		must(0, r.framer.WriteData(r.nextID, true, r.request))
		r.open[r.nextID] = &bareCall{start: time.Now()}
		r.nextID += 2
	}
	must(0, r.out.Flush())
}

// receive reads at least one frame, and all that have arrived. It returns how many calls they ended.
func (r *bareReader) receive(results *tally) (ended int) {
	for first := true; first || r.in.Buffered() > 0; first = false {
		frame := must(r.framer.ReadFrame())
		r.Lock()
		id := frame.Header().StreamID
		call := r.open[id]
		end := func(err error) {
			results.add(call.start, err)
			delete(r.open, id)
			ended++
		}
		switch frame := frame.(type) {
		case *http2.SettingsFrame:
			if !frame.IsAck() {
				must(0, r.framer.WriteSettingsAck())
			}
		case *http2.DataFrame:
			call.reply = append(call.reply, frame.Data()...)
		case *http2.RSTStreamFrame:
			if call != nil {
				end(errors.New(frame.ErrCode.String()))
			}
		case *http2.MetaHeadersFrame:
			if frame.StreamEnded() {
				end(outcome(frame.Fields, call.reply))
			}
		}
		r.Unlock()
	}
	return ended
}

func outcome(trailers []hpack.HeaderField, reply []byte) error {
	message := "no status"
	for _, field := range trailers {
		if field.Name == "grpc-status" && field.Value == "0" {
			expect(bytes.Contains(reply, value), "a read")
			return nil
		}
		if field.Name == "grpc-message" {
			message = field.Value
		}
	}
	return errors.New(message)
}

// keepInFlight starts a read for each one that ends.
func (r *bareReader) keepInFlight(count int, results *tally) {
	r.start(count)
	for count > 0 {
		if ended := r.receive(results); time.Since(begun) < *duration {
			r.start(ended)
		} else {
			count -= ended
		}
	}
}

// offer starts reads on schedule, however slowly they are answered.
func (r *bareReader) offer(perSecond float64, results *tally) {
	total := int(duration.Seconds() * perSecond)
	go func() {
		for started := 0; started < total; time.Sleep(5 * time.Millisecond) {
			due := min(int(time.Since(begun).Seconds()*perSecond), total)
			r.start(due - started)
			started = due
		}
	}()
	for ended := 0; ended < total; {
		ended += r.receive(results)
	}
}
