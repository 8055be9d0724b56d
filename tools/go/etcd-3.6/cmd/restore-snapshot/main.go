// Command restore-snapshot makes a member's data folder from a snapshot, as `etcdutl snapshot restore` does.
package main

import (
	"flag"
	"log"

	"go.etcd.io/etcd/etcdutl/v3/snapshot"
	"go.uber.org/zap"
)

func main() {
	var config snapshot.RestoreConfig
	flag.StringVar(&config.Name, "name", "", "the member's name")
	flag.StringVar(&config.OutputDataDir, "data-dir", "", "the folder to create")
	flag.StringVar(&config.InitialCluster, "initial-cluster", "", "NAME=PEER_URL,...")
	flag.StringVar(&config.InitialClusterToken, "initial-cluster-token", "", "decides the cluster's ID")
	peerURL := flag.String("initial-advertise-peer-urls", "", "the member's peer URL")
	flag.Parse()
	config.PeerURLs = []string{*peerURL}
	config.SnapshotPath = flag.Arg(0)
	if err := snapshot.NewV3(zap.NewNop()).Restore(config); err != nil {
		log.Fatal(err)
	}
}
