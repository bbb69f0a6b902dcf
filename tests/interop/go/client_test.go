package interop

import (
	"bytes"
	"os"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsar/crypto"
)

func TestFailoverHandsTheUnacknowledgedToTheNextConsumer(t *testing.T) {
	f := start(t)
	first := f.subscribe(consuming{Type: pulsar.Failover, Name: "a", AckWithResponse: true})
	second := f.subscribe(consuming{Type: pulsar.Failover, Name: "b"})
	f.publish(producing{DisableBatching: true}, 0, 4, 1)
	f.NoError(first.AckCumulative(f.receive(first, 4)[1]))
	first.Close()
	f.Equal([]int{2, 3}, f.numbers(second, 2))
}

func TestKeySharedKeepsEachKeyAtOneConsumer(t *testing.T) {
	f := start(t)
	heard, owners, busy := make(chan pulsar.ConsumerMessage, 90), map[string]string{}, map[string]bool{}
	for _, name := range []string{"a", "b"} {
		f.subscribe(consuming{Type: pulsar.KeyShared, Name: name, MessageChannel: heard})
	}
	f.publish(producing{BatcherBuilderType: pulsar.KeyBasedBatchBuilder}, 0, 90, 30)
	for range 90 {
		one := <-heard
		f.Contains([]string{"", one.Consumer.Name()}, owners[one.Key()])
		owners[one.Key()], busy[one.Consumer.Name()] = one.Consumer.Name(), true
	}
	f.Len(busy, 2)
}

func TestStickyRangesMayNotOverlap(t *testing.T) {
	f := start(t)
	sticky := func(span ...int) consuming {
		return consuming{Type: pulsar.KeyShared, KeySharedPolicy: must(pulsar.NewKeySharedPolicySticky(span))}
	}
	consumer := f.subscribe(sticky(0, 65535))
	_, err := f.trySubscribe(sticky(100, 200))
	f.ErrorContains(err, "ConsumerAssignError")
	f.publish(producing{}, 0, 5, 5)
	f.Equal(upTo(5), f.numbers(consumer, 5))
}

func TestTheBetterPriorityGetsEverything(t *testing.T) {
	f := start(t)
	f.subscribe(consuming{Type: pulsar.Shared, PriorityLevel: 1})
	better := f.subscribe(consuming{Type: pulsar.Shared})
	f.Eventually(func() bool { return strings.Count(f.admin("GET", "/stats", ""), `Permits":1000`) == 2 }, patience, time.Second/20)
	f.publish(producing{DisableBatching: true}, 0, 10, 1)
	f.Equal(upTo(10), f.numbers(better, 10))
}

func TestAPatternFindsPartitionsThatHaveGrown(t *testing.T) {
	f := start(t)
	f.admin("PUT", "/partitions", "2")
	f.publish(producing{}, 0, 20, 20)
	f.admin("POST", "/partitions", "3")
	f.publish(producing{}, 20, 40, 20)
	f.ElementsMatch(upTo(40), f.numbers(f.subscribe(consuming{TopicsPattern: f.topic + ".*"}), 40))
	f.Len(must(f.client.TopicPartitions(f.topic)), 3)
}

func TestOnlyTheUnacknowledgedPartOfABatchComesAgain(t *testing.T) {
	f := start(t)
	options := consuming{EnableBatchIndexAcknowledgment: true, AckWithResponse: true}
	f.publish(producing{BatchingMaxPublishDelay: patience}, 0, 4, 1)
	consumer := f.subscribe(options)
	messages := f.receive(consumer, 4)
	f.NoError(consumer.Ack(messages[0]))
	f.NoError(consumer.Ack(messages[2]))
	consumer.Close()
	f.Equal([]int{1, 3}, f.numbers(f.subscribe(options), 2))
}

func TestRetriesAndNegativeAcknowledgementsLeadToTheDeadLetterTopic(t *testing.T) {
	f := start(t)
	policy := &pulsar.DLQPolicy{MaxDeliveries: 2, DeadLetterTopic: f.topic + "-dead", RetryLetterTopic: f.topic + "-retry"}
	consumer := f.subscribe(consuming{Type: pulsar.Shared, DLQ: policy, RetryEnable: true, NackRedeliveryDelay: time.Millisecond})
	f.publish(producing{}, 7, 8, 1)
	consumer.ReconsumeLater(f.receive(consumer, 1)[0], time.Millisecond)
	for count := range uint32(2) {
		message := f.receive(consumer, 1)[0]
		f.Equal([]any{policy.RetryLetterTopic, count}, []any{message.Topic(), message.RedeliveryCount()})
		consumer.Nack(message)
	}
	f.Equal([]int{7}, f.numbers(f.subscribe(consuming{Topic: policy.DeadLetterTopic}), 1))
}

func TestRedeliveriesAreCountedAcrossAReconnect(t *testing.T) {
	f := start(t)
	options := consuming{Type: pulsar.Shared, NackRedeliveryDelay: time.Millisecond}
	first := f.subscribe(options)
	f.publish(producing{}, 0, 1, 1)
	first.Nack(f.receive(first, 1)[0])
	f.EqualValues(1, f.receive(first, 1)[0].RedeliveryCount())
	first.Close()
	f.NotZero(f.receive(f.subscribe(options), 1)[0].RedeliveryCount())
}

func TestADelayedMessageWaitsThroughAnUnload(t *testing.T) {
	f := start(t)
	consumer, started := f.subscribe(consuming{Type: pulsar.Shared}), time.Now()
	must(f.producer(producing{}).Send(f.ctx, &outgoing{Payload: []byte("1"), DeliverAfter: 2 * time.Second}))
	f.admin("PUT", "/unload", "")
	f.Equal([]int{1}, f.numbers(consumer, 1))
	f.Greater(time.Since(started), 1990*time.Millisecond)
}

func TestARepeatedSequenceIDIsStoredOnce(t *testing.T) {
	f := start(t)
	f.admin("PUT", "", "")
	f.admin("POST", "/deduplicationEnabled", "true")
	producer := f.producer(producing{Name: "p", DisableBatching: true})
	for _, id := range []int64{1, 2, 2, 3} {
		must(producer.Send(f.ctx, &outgoing{Payload: []byte{'0' + byte(id)}, SequenceID: &id}))
	}
	f.Equal([]int{1, 2, 3}, f.numbers(f.subscribe(consuming{}), 3))
}

func TestEncryptedChunksPassThrough(t *testing.T) {
	f := start(t)
	keys, payload := crypto.NewFileKeyReader(os.Getenv("PUBLIC_KEY"), os.Getenv("PRIVATE_KEY")), bytes.Repeat([]byte("abc"), 1000)
	encryption := &pulsar.ProducerEncryptionInfo{KeyReader: keys, Keys: []string{"k"}}
	producer := f.producer(producing{DisableBatching: true, EnableChunking: true, ChunkMaxMessageSize: 1000, Encryption: encryption})
	must(producer.Send(f.ctx, &outgoing{Payload: payload}))
	consumer := f.subscribe(consuming{Decryption: &pulsar.MessageDecryptionInfo{KeyReader: keys}})
	f.Equal(payload, f.receive(consumer, 1)[0].Payload())
}

func TestAProducerIsRefusedBesideAnExclusiveOneAndAfterTermination(t *testing.T) {
	f := start(t)
	first := f.producer(producing{ProducerAccessMode: pulsar.ProducerAccessModeExclusive})
	_, err := f.tryProducer(producing{ProducerAccessMode: pulsar.ProducerAccessModeExclusive})
	f.ErrorContains(err, "ProducerFenced")
	time.AfterFunc(time.Second/5, first.Close)
	f.publish(producing{ProducerAccessMode: pulsar.ProducerAccessModeWaitForExclusive}, 0, 1, 1)
	f.admin("POST", "/terminate", "")
	_, err = f.tryProducer(producing{})
	f.ErrorContains(err, "TopicTerminated")
}

func TestANonPersistentTopicServesOnlyThosePresent(t *testing.T) {
	f := start(t)
	f.topic = "non-" + f.topic
	f.publish(producing{}, 0, 1, 1)
	consumer := f.subscribe(consuming{})
	f.Eventually(func() bool { return strings.Contains(f.admin("GET", "/stats", ""), `Permits":1000`) }, patience, time.Second/20)
	f.publish(producing{}, 1, 2, 1)
	f.Equal([]int{1}, f.numbers(consumer, 1))
}

func TestCompactionKeepsEachKeysLastValue(t *testing.T) {
	f := start(t)
	schema := pulsar.NewBytesSchema(nil)
	f.publish(producing{DisableBatching: true, Schema: schema}, 0, 10, 3)
	f.admin("PUT", "/compaction", "")
	f.Eventually(func() bool { return strings.Contains(f.admin("GET", "/compaction", ""), "SUCCESS") }, patience, time.Second/20)
	f.Equal([]int{7, 8, 9}, f.numbers(f.subscribe(consuming{ReadCompacted: true}), 3))
	options := pulsar.TableViewOptions{Topic: f.topic, Schema: schema, SchemaValueType: reflect.TypeFor[[]byte]()}
	view := must(f.client.CreateTableView(options))
	f.Equal(map[string]any{"key-0": []byte("9"), "key-1": []byte("7"), "key-2": []byte("8")}, view.Entries())
}

func TestAReaderSeeks(t *testing.T) {
	f := start(t)
	f.publish(producing{DisableBatching: true}, 0, 3, 1)
	options := pulsar.ReaderOptions{Topic: f.topic, StartMessageID: pulsar.EarliestMessageID(), StartMessageIDInclusive: true}
	reader, read := must(f.client.CreateReader(options)), []pulsar.Message{}
	for reader.HasNext() {
		read = append(read, must(reader.Next(f.ctx)))
	}
	f.Len(read, 3)
	f.NoError(reader.SeekByTime(time.Now().Add(-time.Hour)))
	f.Equal("0", string(must(reader.Next(f.ctx)).Payload()))
	f.NoError(reader.Seek(read[2].ID()))
	f.Equal("2", string(must(reader.Next(f.ctx)).Payload()))
}
