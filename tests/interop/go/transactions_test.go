package interop

import (
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsar/log"
)

func startWithTransactions(t *testing.T) *fixture {
	f := start(t)
	options := pulsar.ClientOptions{URL: os.Getenv("GEMINGA_URL"), EnableTransaction: true, Logger: log.DefaultNopLogger()}
	f.client = must(pulsar.NewClient(options))
	t.Cleanup(f.client.Close)
	return f
}

func (f *fixture) begin() pulsar.Transaction { return must(f.client.NewTransaction(time.Hour)) }

// This client names the transaction only in the command, and leaves the last one's id on later plain batches.
func TestOneProducerCommitsAbortsCommitsAndSendsPlainly(t *testing.T) {
	f := startWithTransactions(t)
	producer, consumer := f.producer(producing{}), f.subscribe(consuming{})
	for number, commits := range []bool{true, false, true} {
		transaction := f.begin()
		must(producer.Send(f.ctx, &outgoing{Payload: []byte(strconv.Itoa(number)), Transaction: transaction}))
		if commits {
			f.NoError(transaction.Commit(f.ctx))
		} else {
			f.NoError(transaction.Abort(f.ctx))
		}
	}
	must(producer.Send(f.ctx, &outgoing{Payload: []byte("3")}))
	f.Equal([]int{0, 2, 3}, f.numbers(consumer, 3))
	f.Equal("0\n2\n3\n", f.geminga("consume", "-n", "3"))
}

func TestAnAcknowledgementConflictsUntilItsTransactionAborts(t *testing.T) {
	f := startWithTransactions(t)
	consumer := f.subscribe(consuming{Type: pulsar.Shared, AckWithResponse: true})
	f.publish(producing{DisableBatching: true}, 0, 1, 1)
	message, first, last := f.receive(consumer, 1)[0], f.begin(), f.begin()
	f.NoError(consumer.AckWithTxn(message, first))
	f.ErrorContains(consumer.AckWithTxn(message, f.begin()), "TransactionConflict")
	f.NoError(first.Abort(f.ctx))
	f.NoError(consumer.AckWithTxn(f.receive(consumer, 1)[0], last))
	f.NoError(last.Commit(f.ctx))
	consumer.Close()
	f.publish(producing{}, 1, 2, 1)
	f.Equal([]int{1}, f.numbers(f.subscribe(consuming{Type: pulsar.Shared}), 1))
}
