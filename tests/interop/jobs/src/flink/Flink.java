import java.util.*;
import java.util.concurrent.ConcurrentLinkedQueue;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.common.functions.MapFunction;
import org.apache.flink.api.common.restartstrategy.RestartStrategies;
import org.apache.flink.api.common.serialization.SimpleStringSchema;
import org.apache.flink.api.common.state.CheckpointListener;
import org.apache.flink.api.connector.source.lib.NumberSequenceSource;
import org.apache.flink.connector.base.DeliveryGuarantee;
import org.apache.flink.connector.pulsar.sink.*;
import org.apache.flink.runtime.state.*;
import org.apache.flink.streaming.api.checkpoint.CheckpointedFunction;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;

/** Flink's exactly-once sink, restored from checkpoints whose transactions are committed and still open. */
public class Flink {
    static final int COUNT = 3000;

    enum Fault { JOB_AFTER_COMMIT, JOB_AND_BROKER_BEFORE_COMMIT, BROKER, JOB_AND_BROKER_AFTER_COMMIT }

    // Flink runs in this process, so these outlive the job's restarts.
    static final Queue<Fault> faults = new ConcurrentLinkedQueue<>(List.of(Fault.values()));
    static volatile Servers servers;

    public static void main(String[] arguments) {
        Servers.run(Flink::run, "standalone");
    }

    static void run(Servers started) throws Exception {
        servers = started;
        servers.create("output");
        var sink = PulsarSink.<String>builder().setServiceUrl(servers.url).setTopics("output")
                .setSerializationSchema(new SimpleStringSchema()).setDeliveryGuarantee(DeliveryGuarantee.EXACTLY_ONCE)
                // The count waits this long for a transaction that a failed job has left open.
                .setConfig(PulsarSinkOptions.PULSAR_WRITE_TRANSACTION_TIMEOUT, 20_000L).build();
        var flink = StreamExecutionEnvironment.createLocalEnvironment(1).enableCheckpointing(300);
        flink.setRestartStrategy(RestartStrategies.fixedDelayRestart(10, 100));
        flink.fromSource(new NumberSequenceSource(0, COUNT - 1), WatermarkStrategy.noWatermarks(), "numbers")
                .map(new Saboteur()).sinkTo(sink);
        flink.execute();
        Numbers.check(faults.isEmpty(), "the job was over before " + faults);
        Numbers.expectOnce(servers.url, "output", COUNT);
    }

    /** It shares the sink's thread, and hears of a completed checkpoint after the sink has committed it. */
    static class Saboteur implements MapFunction<Long, String>, CheckpointedFunction, CheckpointListener {
        private int passed;
        private long checkpoint;
        private boolean isDue;

        @Override
        public String map(Long number) throws Exception {
            if (isDue && faults.peek() == Fault.JOB_AND_BROKER_BEFORE_COMMIT) {
                // The checkpoint completes meanwhile, but the sink cannot hear of it.
                Thread.sleep(1000);
                strike();
            }
            passed++;
            Thread.sleep(3);
            return number.toString();
        }

        @Override
        public void initializeState(FunctionInitializationContext context) {
            context.getRestoredCheckpointId().ifPresent(id -> System.out.println("restored checkpoint " + id));
        }

        @Override
        public void snapshotState(FunctionSnapshotContext context) {
            checkpoint = context.getCheckpointId();
            isDue = passed >= COUNT / 10 && !faults.isEmpty();
        }

        @Override
        public void notifyCheckpointComplete(long id) throws Exception {
            if (isDue && faults.peek() != Fault.JOB_AND_BROKER_BEFORE_COMMIT) {
                strike();
            }
        }

        private void strike() throws Exception {
            var fault = faults.remove();
            System.out.println("killing " + fault + " at checkpoint " + checkpoint);
            passed = 0;
            isDue = false;
            if (fault != Fault.JOB_AFTER_COMMIT) {
                servers.killAndRestart();
            }
            if (fault != Fault.BROKER) {
                throw new IllegalStateException("failing on purpose");
            }
        }
    }
}
