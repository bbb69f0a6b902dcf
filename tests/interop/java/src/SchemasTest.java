import static org.junit.Assert.*;

import com.google.protobuf.Duration;
import com.google.protobuf.Timestamp;
import java.util.List;
import org.apache.pulsar.client.admin.PulsarAdminException;
import org.apache.pulsar.client.api.*;
import org.apache.pulsar.client.api.PulsarClientException.IncompatibleSchemaException;
import org.apache.pulsar.common.schema.KeyValue;
import org.apache.pulsar.common.schema.KeyValueEncodingType;
import org.junit.Test;

public class SchemasTest extends Fixture {
    public static class User {
        public String name = "a";
    }

    public static class LaterUser {
        public String name = "b";
        public String city = "c";
    }

    public static class Other {
        public int count;
    }

    /** Sends a value, has another schema refused, and reads the value with whatever schema the broker gives. */
    private <T> Object roundTrip(String suffix, Schema<T> schema, T value, Schema<?> misfit) throws Exception {
        client.newProducer(schema).topic(topic + suffix).create().send(value);
        assertThrows(IncompatibleSchemaException.class, client.newProducer(misfit).topic(topic + suffix)::create);
        var reader = client.newReader(Schema.AUTO_CONSUME()).topic(topic + suffix).startMessageId(MessageId.earliest);
        var read = reader.create().readNext().getValue();
        assertEquals(schema.getSchemaInfo().getType(), admin.schemas().getSchemaInfo(topic + suffix).getType());
        return read.getFields().isEmpty() ? read.getNativeObject() : read.getField(read.getFields().get(0));
    }

    @Test
    public void everyKindIsStoredAndEnforced() throws Exception {
        assertEquals(7L, roundTrip("Long", Schema.INT64, 7L, Schema.STRING));
        assertEquals("a", roundTrip("Avro", Schema.AVRO(User.class), new User(), Schema.AVRO(Other.class)));
        assertEquals("a", roundTrip("Json", Schema.JSON(User.class), new User(), Schema.JSON(Other.class)));
        var span = Duration.newBuilder().setSeconds(7).build();
        assertEquals(7L, roundTrip("Native", Schema.PROTOBUF_NATIVE(Duration.class), span,
                Schema.PROTOBUF_NATIVE(Timestamp.class)));
        var pair = Schema.KeyValue(Schema.STRING, Schema.AVRO(User.class), KeyValueEncodingType.SEPARATED);
        var read = roundTrip("Pair", pair, new KeyValue<>("k", new User()),
                Schema.KeyValue(Schema.STRING, Schema.AVRO(Other.class)));
        assertEquals("k", ((KeyValue<?, ?>) read).getKey());
        assertEquals(Long.valueOf(0), admin.schemas().getVersionBySchema(topic + "Pair", pair.getSchemaInfo()));
        var consumer = client.newConsumer(Schema.PROTOBUF(Duration.class)).topic(topic).subscriptionName("s").subscribe();
        client.newProducer(Schema.PROTOBUF(Duration.class)).topic(topic).create().send(span);
        assertEquals(span, consumer.receive().getValue());
    }

    @Test
    public void oneProducerSendsTwoVersions() throws Exception {
        var consumer = client.newConsumer(Schema.AVRO(LaterUser.class)).topic(topic).subscriptionName("s").subscribe();
        var producer = client.newProducer(Schema.AVRO(LaterUser.class)).topic(topic).create();
        producer.newMessage(Schema.AVRO(User.class)).value(new User()).send();
        assertThrows(IncompatibleSchemaException.class, producer.newMessage(Schema.INT8).value((byte) 1)::send);
        var message = consumer.receive();
        assertEquals(List.of("a", (byte) 1), List.of(message.getValue().name, message.getSchemaVersion()[7]));
    }

    @Test
    public void theAdminClientManagesVersions() throws Exception {
        var schemas = admin.schemas();
        var later = Schema.AVRO(LaterUser.class).getSchemaInfo();
        schemas.createSchema(topic, Schema.AVRO(User.class).getSchemaInfo());
        assertTrue(schemas.testCompatibility(topic, later).isCompatibility());
        schemas.createSchema(topic, later);
        assertEquals(1, schemas.getSchemaInfoWithVersion(topic).getVersion());
        assertArrayEquals(later.getSchema(), schemas.getAllSchemas(topic).get(1).getSchema());
        assertThrows(PulsarAdminException.ConflictException.class,
                () -> schemas.createSchema(topic, Schema.STRING.getSchemaInfo()));
        schemas.deleteSchema(topic);
        assertThrows(PulsarAdminException.NotFoundException.class, () -> schemas.getSchemaInfo(topic, 0));
    }
}
