// Command shift-revision makes a stopped member diverge. It removes the newest revisions from the member's
// database, or adds some, and leaves its raft index as it is. A crash of etcd 3.5.0 to 3.5.2 could do the first.
package main

import (
	"encoding/binary"
	"flag"
	"log"
	"path/filepath"
	"time"

	bolt "go.etcd.io/bbolt"
	"go.etcd.io/etcd/api/v3/mvccpb"
)

// A row's key is its revision in 8 bytes, an underscore, and its place within the revision in 8 more.
func revisionOf(row []byte) int64 { return int64(binary.BigEndian.Uint64(row)) }

func rowAt(revision int64) []byte {
	row := make([]byte, 17)
	binary.BigEndian.PutUint64(row, uint64(revision))
	row[8] = '_'
	return row
}

func shift(rows *bolt.Bucket, by int64) error {
	last, _ := rows.Cursor().Last()
	if last == nil {
		log.Fatal("the database has no revisions")
	}
	target := revisionOf(last) + by
	if by > 0 {
		kv := mvccpb.KeyValue{Key: []byte("diverged"), CreateRevision: target, ModRevision: target, Version: 1}
		value, err := kv.Marshal()
		if err != nil {
			return err
		}
		return rows.Put(rowAt(target), value)
	}
	for ; last != nil && revisionOf(last) > target; last, _ = rows.Cursor().Last() {
		if err := rows.Delete(last); err != nil {
			return err
		}
	}
	return nil
}

func main() {
	dataDir := flag.String("data-dir", "", "the member's folder")
	by := flag.Int64("by", -1, "how many revisions to add; a negative number removes them")
	flag.Parse()
	db, err := bolt.Open(filepath.Join(*dataDir, "member", "snap", "db"), 0o600, &bolt.Options{Timeout: 5 * time.Second})
	if err != nil {
		log.Fatal(err)
	}
	defer db.Close()
	if err := db.Update(func(tx *bolt.Tx) error { return shift(tx.Bucket([]byte("key")), *by) }); err != nil {
		log.Fatal(err)
	}
}
