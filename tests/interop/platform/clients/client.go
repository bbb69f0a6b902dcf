// Pulsar's Go client, which takes the orders that applications.py describes.
package main

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/apache/pulsar-client-go/pulsar"
)

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func connect() pulsar.Client {
	options := pulsar.ClientOptions{
		URL: os.Getenv("URL"), TLSTrustCertsFilePath: os.Getenv("TLS_CA"), TLSValidateHostname: true,
		EnableTransaction: true,
	}
	if token := os.Getenv("TOKEN"); token != "" {
		options.Authentication = pulsar.NewAuthenticationToken(token)
	}
	if issuer := os.Getenv("ISSUER"); issuer != "" {
		options.Authentication = pulsar.NewAuthenticationOAuth2(map[string]string{
			"type": "client_credentials", "issuerUrl": issuer,
			"audience": os.Getenv("AUDIENCE"), "privateKey": os.Getenv("KEY_FILE"),
		})
	}
	return must(pulsar.NewClient(options))
}

func onReceipt(_ pulsar.MessageID, message *pulsar.ProducerMessage, err error) {
	if err != nil {
		fmt.Printf("failed %s: %v\n", message.Payload, err)
	} else {
		fmt.Printf("sent %s\n", message.Payload)
	}
}

func main() {
	ctx, client, topic := context.Background(), connect(), os.Getenv("TOPIC")
	defer client.Close()
	consumer := must(client.Subscribe(pulsar.ConsumerOptions{Topic: topic, SubscriptionName: "go"}))
	producer := must(client.CreateProducer(pulsar.ProducerOptions{Topic: topic, SendTimeout: -1}))
	go func() {
		for message := range consumer.Chan() {
			fmt.Printf("got %s\n", message.Payload())
			// An acknowledgement that is lost with its connection only brings the message again.
			_ = consumer.Ack(message)
		}
	}()
	fmt.Println("ready")
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		switch order, text, _ := strings.Cut(lines.Text(), " "); order {
		case "send":
			producer.SendAsync(ctx, &pulsar.ProducerMessage{Payload: []byte(text)}, onReceipt)
		case "visit":
			visitor := must(client.CreateProducer(pulsar.ProducerOptions{Topic: text}))
			must(visitor.Send(ctx, &pulsar.ProducerMessage{Payload: []byte("go")}))
			visitor.Close()
			fmt.Println("visited", text)
		case "read", "view":
			reader := must(client.CreateReader(pulsar.ReaderOptions{
				Topic: text, StartMessageID: pulsar.EarliestMessageID(), ReadCompacted: order == "view",
			}))
			for reader.HasNext() {
				message := must(reader.Next(ctx))
				at := message.ID()
				word, _, _ := strings.Cut(string(message.Payload()), " ")
				fmt.Printf("read %d:%d:%d %s\n", at.LedgerID(), at.EntryID(), at.BatchIdx(), word)
			}
			reader.Close()
			fmt.Println("finished")
		case "commit", "abort":
			transaction := must(client.NewTransaction(time.Minute))
			must(producer.Send(ctx, &pulsar.ProducerMessage{Payload: []byte(text), Transaction: transaction}))
			if order == "commit" {
				check(transaction.Commit(ctx))
			} else {
				check(transaction.Abort(ctx))
			}
			fmt.Println("ended", text)
		}
	}
}
