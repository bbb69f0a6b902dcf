// Pulsar's own Go client, unchanged. tests/interop/run sets the environment.
package interop

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
	"github.com/apache/pulsar-client-go/pulsar/log"
	"github.com/stretchr/testify/require"
)

const patience = time.Minute

type (
	producing = pulsar.ProducerOptions
	consuming = pulsar.ConsumerOptions
	outgoing  = pulsar.ProducerMessage
)

// A topic of one test's own, and a client.
type fixture struct {
	*require.Assertions
	ctx    context.Context
	client pulsar.Client
	topic  string
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func start(t *testing.T) *fixture { return startAt(t, os.Getenv("GEMINGA_URL")) }

func startAt(t *testing.T, url string) *fixture {
	t.Parallel()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	options := pulsar.ClientOptions{URL: url, Logger: log.DefaultNopLogger()}
	if strings.HasPrefix(url, "pulsar+ssl") {
		options.TLSTrustCertsFilePath, options.TLSValidateHostname = os.Getenv("TLS_CA"), true
	}
	client := must(pulsar.NewClient(options))
	t.Cleanup(func() { cancel(); client.Close() })
	return &fixture{require.New(t), ctx, client, "persistent://" + os.Getenv("NAMESPACE") + "/" + t.Name()}
}

func (f *fixture) admin(method, route, body string) string {
	url := os.Getenv("GEMINGA_ADMIN_URL") + "/admin/v2/" + strings.Replace(f.topic, "://", "/", 1) + route
	request := must(http.NewRequest(method, url, strings.NewReader(body)))
	request.Header.Set("Content-Type", "application/json")
	response := must(http.DefaultClient.Do(request))
	defer response.Body.Close()
	answer := string(must(io.ReadAll(response.Body)))
	f.Less(response.StatusCode, 300, answer)
	return answer
}

// Runs a command on the topic, and so the Rust SDK.
func (f *fixture) geminga(command string, flags ...string) string {
	arguments := append([]string{command, f.topic}, flags...)
	return string(must(exec.CommandContext(f.ctx, os.Getenv("GEMINGA"), arguments...).Output()))
}

func (f *fixture) tryProducer(options producing) (pulsar.Producer, error) {
	options.Topic = f.topic
	return f.client.CreateProducer(options)
}

func (f *fixture) producer(options producing) pulsar.Producer { return must(f.tryProducer(options)) }

func (f *fixture) trySubscribe(options consuming) (pulsar.Consumer, error) {
	if options.TopicsPattern == "" && options.Topic == "" {
		options.Topic = f.topic
	}
	options.SubscriptionName, options.SubscriptionInitialPosition = "s", pulsar.SubscriptionPositionEarliest
	return f.client.Subscribe(options)
}

func (f *fixture) subscribe(options consuming) pulsar.Consumer { return must(f.trySubscribe(options)) }

// Sends the numbers from first up to end, which take turns among so many keys.
func (f *fixture) publish(options producing, first, end, keys int) {
	producer, outcomes := f.producer(options), make(chan error, end-first)
	defer producer.Close()
	for number := first; number < end; number++ {
		message := &outgoing{Payload: []byte(strconv.Itoa(number)), Key: fmt.Sprint("key-", number%keys)}
		producer.SendAsync(f.ctx, message, func(_ pulsar.MessageID, _ *outgoing, err error) { outcomes <- err })
	}
	f.NoError(producer.FlushWithCtx(f.ctx))
	for range end - first {
		f.NoError(<-outcomes)
	}
}

func (f *fixture) receive(consumer pulsar.Consumer, count int) (messages []pulsar.Message) {
	for range count {
		messages = append(messages, must(consumer.Receive(f.ctx)))
	}
	return messages
}

func (f *fixture) numbers(consumer pulsar.Consumer, count int) (numbers []int) {
	for _, message := range f.receive(consumer, count) {
		numbers = append(numbers, must(strconv.Atoi(string(message.Payload()))))
	}
	return numbers
}

func upTo(end int) (numbers []int) {
	for number := range end {
		numbers = append(numbers, number)
	}
	return numbers
}
