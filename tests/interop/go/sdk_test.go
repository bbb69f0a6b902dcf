package interop

import (
	"bytes"
	"os"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
)

func TestEveryCompressionReachesThisClientAndTheSDK(t *testing.T) {
	f := start(t)
	for index, kind := range []pulsar.CompressionType{pulsar.NoCompression, pulsar.LZ4, pulsar.ZLib, pulsar.ZSTD} {
		f.publish(producing{CompressionType: kind}, 2*index, 2*index+2, 1)
	}
	f.geminga("produce", "--compression", "lz4", "-m", "8", "-m", "9")
	f.geminga("produce", "--compression", "zstd", "-m", "10", "-m", "11")
	f.Equal(upTo(12), f.numbers(f.subscribe(consuming{}), 12))
	f.Equal("0\n1\n2\n3\n4\n5\n6\n7\n", f.geminga("consume", "-n", "8"))
}

func TestTheSDKRoutesKeysAsThisClientDoesAfterALookupOverHTTP(t *testing.T) {
	f := startAt(t, os.Getenv("GEMINGA_ADMIN_URL"))
	f.admin("PUT", "/partitions", "7")
	consumer := f.subscribe(consuming{})
	f.geminga("produce", "--key", "key-0", "--properties", "a=b", "-m", "5")
	theirs := f.receive(consumer, 1)[0]
	f.Equal([]string{"key-0", "5", "b"}, []string{theirs.Key(), string(theirs.Payload()), theirs.Properties()["a"]})
	f.publish(producing{}, 0, 1, 1)
	f.Equal(theirs.Topic(), f.receive(consumer, 1)[0].Topic())
}

func TestChunksCrossBothWaysOverTLS(t *testing.T) {
	f := startAt(t, os.Getenv("TLS_URL"))
	payload := bytes.Repeat([]byte("abc"), 1000)
	producer := f.producer(producing{DisableBatching: true, EnableChunking: true, ChunkMaxMessageSize: 1000})
	must(producer.Send(f.ctx, &outgoing{Payload: payload}))
	f.Equal(string(payload)+"\n", f.geminga("consume", "-n", "1"))
	f.geminga("produce", "--chunking", "--size", "6M")
	f.Equal(6<<20, len(f.receive(f.subscribe(consuming{}), 2)[1].Payload()))
}
