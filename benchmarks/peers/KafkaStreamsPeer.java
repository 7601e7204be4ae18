import com.fasterxml.jackson.annotation.JsonIgnoreProperties;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.ObjectReader;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.time.Duration;
import java.util.HashMap;
import java.util.Map;
import java.util.Properties;
import java.util.UUID;
import java.util.concurrent.CompletableFuture;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.errors.StreamsUncaughtExceptionHandler.StreamThreadExceptionResponse;
import org.apache.kafka.streams.kstream.Consumed;
import org.apache.kafka.streams.kstream.JoinWindows;
import org.apache.kafka.streams.kstream.KStream;
import org.apache.kafka.streams.kstream.StreamJoined;
import org.apache.kafka.streams.state.RocksDBConfigSetter;
import org.rocksdb.Options;

/** Run by kafka_streams.py, with SERVERS IMPRESSIONS_TOPIC CLICKS_TOPIC EVENTS STATE_FOLDER. */
public class KafkaStreamsPeer {
    @JsonIgnoreProperties(ignoreUnknown = true)
    public static class Event {
        public String arm;
        public long timestamp;
    }

    public static class LargerMemtables implements RocksDBConfigSetter {
        public void setConfig(String store, Options options, Map<String, Object> configs) {
            options.setWriteBufferSize(64L << 20);
        }

        public void close(String store, Options options) {}
    }

    static final ObjectReader JSON = new ObjectMapper().readerFor(Event.class);
    static final Map<String, Long> impressions = new HashMap<>(), clicks = new HashMap<>();
    static final CompletableFuture<Long> elapsedNs = new CompletableFuture<>();
    static long events, read, startedNs;

    static Event parse(String topic, byte[] value) {
        try {
            return JSON.readValue(value);
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    static KStream<String, Event> stream(StreamsBuilder builder, String topic) {
        var json = Serdes.<Event>serdeFrom((name, event) -> null, KafkaStreamsPeer::parse);
        return builder.stream(topic, Consumed.with(Serdes.String(), json)
                .withTimestampExtractor((record, partitionTime) -> ((Event) record.value()).timestamp));
    }

    static void tick(String key, Event event) {
        if (read++ == 0) startedNs = System.nanoTime();
        if (read == events) elapsedNs.complete(System.nanoTime() - startedNs);
    }

    static long total(Map<String, Long> byArm) {
        return byArm.values().stream().mapToLong(Long::longValue).sum();
    }

    public static void main(String[] args) throws Exception {
        events = Long.parseLong(args[3]);
        var builder = new StreamsBuilder();
        // Only the arm goes into the join's stores. Impressions are counted on the way in, since the
        // join holds back the unclicked ones whose window is open when the input ends.
        var shown = stream(builder, args[1]).peek(KafkaStreamsPeer::tick).mapValues(event -> event.arm)
                .peek((key, arm) -> impressions.merge(arm, 1L, Long::sum));
        var clicked = stream(builder, args[2]).peek(KafkaStreamsPeer::tick).mapValues(event -> "");
        var window = JoinWindows.ofTimeDifferenceAndGrace(Duration.ofMinutes(10), Duration.ofMinutes(1))
                .before(Duration.ofMinutes(2));
        shown.leftJoin(clicked, (arm, click) -> click == null ? null : arm, window,
                        StreamJoined.with(Serdes.String(), Serdes.String(), Serdes.String()))
                .filter((key, arm) -> arm != null)
                .foreach((key, arm) -> clicks.merge(arm, 1L, Long::sum));

        var settings = new Properties();
        settings.put("application.id", "kafka-streams-" + UUID.randomUUID());
        settings.put("bootstrap.servers", args[0]);
        settings.put("state.dir", args[4]);
        settings.put("rocksdb.config.setter", LargerMemtables.class);
        settings.put("buffered.records.per.partition", 10_000);
        settings.put("consumer.max.poll.records", 10_000);
        settings.put("consumer.fetch.max.wait.ms", 10);
        settings.put("producer.batch.size", 256 << 10);
        try (var streams = new KafkaStreams(builder.build(), settings)) {
            streams.setUncaughtExceptionHandler(error -> {
                elapsedNs.completeExceptionally(error);
                return StreamThreadExceptionResponse.SHUTDOWN_CLIENT;
            });
            streams.start();
            elapsedNs.get();
        }
        System.out.println(elapsedNs.get() + " " + total(impressions) + " " + total(clicks));
    }
}
