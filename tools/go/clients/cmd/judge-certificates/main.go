// judge-certificates serves HTTP/2 with each certificate that it is given, and says whether Go's own client
// accepts that server. The servers stay up until standard input is closed, so that others can try them too.
//
// It reads one JSON object from standard input, of cases by their titles, and writes one line of verdicts.
package main

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"io"
	"log"
	"net"
	"net/http"
	"os"
)

type testCase struct {
	CA, Cert, Key, Name string
}

type verdict struct {
	Port    int    `json:"port"`
	Refusal string `json:"refusal"`
}

func judge(c testCase) verdict {
	pair, err := tls.X509KeyPair([]byte(c.Cert), []byte(c.Key))
	if err != nil {
		log.Fatal(err)
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	server := &http.Server{
		TLSConfig: &tls.Config{Certificates: []tls.Certificate{pair}},
		ErrorLog:  log.New(io.Discard, "", 0),
	}
	go server.ServeTLS(listener, "", "")

	result := verdict{Port: listener.Addr().(*net.TCPAddr).Port}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM([]byte(c.CA))
	connection, err := tls.Dial("tcp", listener.Addr().String(), &tls.Config{RootCAs: roots, ServerName: c.Name})
	if err != nil {
		result.Refusal = err.Error()
	} else {
		connection.Close()
	}
	return result
}

func main() {
	var cases map[string]testCase
	if err := json.NewDecoder(os.Stdin).Decode(&cases); err != nil {
		log.Fatal(err)
	}
	verdicts := map[string]verdict{}
	for title, c := range cases {
		verdicts[title] = judge(c)
	}
	json.NewEncoder(os.Stdout).Encode(verdicts)
	io.Copy(io.Discard, os.Stdin)
}
