package interop

import (
	"reflect"
	"testing"

	"github.com/apache/pulsar-client-go/pulsar"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"
)

func record(fields string) string { return `{"type":"record","name":"R","fields":[` + fields + `]}` }

func TestEveryKindOfSchemaIsStoredAndEnforced(t *testing.T) {
	f := start(t)
	number, text := record(`{"name":"seconds","type":"long"}`), record(`{"name":"seconds","type":"string"}`)
	span, topic := &durationpb.Duration{Seconds: 7}, f.topic
	native := func(message proto.Message) pulsar.Schema { return pulsar.NewProtoNativeSchemaWithMessage(message, nil) }
	for kind, one := range map[string]struct {
		schema, misfit pulsar.Schema
		value          any
	}{
		"INT64":           {pulsar.NewInt64Schema(nil), pulsar.NewStringSchema(nil), int64(7)},
		"JSON":            {pulsar.NewJSONSchema(number, nil), pulsar.NewJSONSchema(text, nil), map[string]int{"seconds": 7}},
		"PROTOBUF":        {pulsar.NewProtoSchema(number, nil), pulsar.NewProtoSchema(text, nil), span},
		"PROTOBUF_NATIVE": {native(span), native(&timestamppb.Timestamp{}), span},
	} {
		f.topic = topic + kind
		must(f.producer(producing{Schema: one.schema}).Send(f.ctx, &outgoing{Value: one.value}))
		_, err := f.tryProducer(producing{Schema: one.misfit})
		f.ErrorContains(err, "IncompatibleSchema", kind)
		message := f.receive(f.subscribe(consuming{Schema: one.schema}), 1)[0]
		if _, isProtobuf := one.value.(proto.Message); isProtobuf {
			var read durationpb.Duration
			f.NoError(message.GetSchemaValue(&read))
			f.True(proto.Equal(span, &read), kind)
		} else {
			read := reflect.New(reflect.TypeOf(one.value))
			f.NoError(message.GetSchemaValue(read.Interface()))
			f.Equal(one.value, read.Elem().Interface())
		}
	}
}

func TestEachMessageIsDecodedWithItsOwnSchemaVersion(t *testing.T) {
	f := start(t)
	avro := func(fields string) pulsar.Schema { return pulsar.NewAvroSchema(record(fields), nil) }
	first, second := avro(`{"name":"a","type":"int"}`), avro(`{"name":"b","type":"string","default":""},{"name":"a","type":"int"}`)
	producer := f.producer(producing{Schema: first})
	must(producer.Send(f.ctx, &outgoing{Value: map[string]any{"a": 0}}))
	must(producer.Send(f.ctx, &outgoing{Value: map[string]any{"a": 1, "b": "x"}, Schema: second}))
	for version, message := range f.receive(f.subscribe(consuming{Schema: first}), 2) {
		var value map[string]any
		f.NoError(message.GetSchemaValue(&value))
		f.EqualValues(version, value["a"])
		f.Equal([]byte{0, 0, 0, 0, 0, 0, 0, byte(version)}, message.SchemaVersion())
	}
	_, err := f.tryProducer(producing{Schema: avro(`{"name":"a","type":"string"}`)})
	f.ErrorContains(err, "IncompatibleSchema")
}
