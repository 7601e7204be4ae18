"""Limits of size. docs/guarantees.md says what happens past each."""

from bandit_worker.core.units import MINUTE

MAX_RECORD_BYTES = 1 << 20
MAX_NESTING = 200
MAX_BINARY_NESTING = 64  # in Avro and Protobuf, within what their libraries take
MAX_PROTOBUF_VALUES = 2_000_000  # fields of one record's messages, set or not
MAX_AVRO_VALUES_PER_BYTE = 8  # in one record, beyond the first MAX_ITEMS
MAX_ID_LENGTH = 1024
MAX_ID_PARTS = 8
MAX_PATH_LENGTH = 2000
MAX_PATH_DEPTH = 32
MAX_ITEMS = 1000  # events in one record
MAX_NAME_LENGTH = 256
MAX_TIME_LENGTH = 100  # characters
MAX_POSITION = 1000
MAX_REWARD = 1e30  # sums of squares stay finite
MAX_WINDOW_DAYS = 30
MAX_WATCHED_METRICS = 20  # in one experiment
MAX_WINDOWS_PER_UNIT = 10_000  # held at once, in all experiments
MAX_UNIT_TALLIES = 1 << 16  # of a unit on an arm, in all experiments
MAX_POOLS = 200_000  # of an arm's traffic for a metric, which units are compared with
MAX_DISCOUNTED_UNITS = 100_000
MAX_TRACE_BYTES = 8 << 20  # of recent events, which can be withdrawn if their unit is discounted
MAX_REAPPLIED_EVENTS = 2_000_000  # in one shard, before they must be earned by reading others
MAX_MISDATED_RUN = 127  # rows in a row, in one partition

CONFIG_WAIT = 10 * MINUTE  # for an impression's experiment to be added
MAX_EARLY_BYTES = 16 << 20  # of such impressions with their records, in one shard

MAX_SCHEMA_BYTES = 4 << 20  # with its references
MAX_SCHEMA_REFERENCES = 100
MAX_CACHED_SCHEMAS, MAX_CACHED_SCHEMA_BYTES = 1000, 64 << 20
MAX_UNKNOWN_IDS, MAX_UNKNOWN_IDS_PER_S = 1000, 20  # that a registry is asked for at once, and from then on

MAX_ARMS = 10_000
MAX_UNLISTED_ARMS = 1_000
MAX_ARMS_IN_ALL = 200_000
MAX_EXPERIMENTS = 20_000  # that templates have started, at once
MAX_REPLACED_EXPERIMENTS = 200  # in one mini-batch, once there are that many
MAX_LISTED_ACTIONS = MAX_EXCLUDED_SPANS = 100  # in one experiment
MAX_MODEL_NUMBERS = 200_000  # a contextual policy then fits Kafka's default message size
MAX_FEATURES = 100  # of the context and the arms together, under `contextual`
MAX_CATALOGUE = 200_000  # arms that `contextual` remembers, and that one request may offer
MAX_SLATE_PAIRS = MAX_ARMS * MAX_POSITION  # of a position and an eligible arm
MAX_LISTED_ARMS = 200  # of those that are discovered, in its policy
MAX_ARMS_COMPARED_UNASKED = 100  # with more, comparisons need `control`, `watch` or attribution by unit
MAX_COMPARISONS = 1_000  # in one policy
MAX_STRATA_ROWS = 1 << 18  # for one metric of one experiment, of 56 bytes each
MAX_EXPERIMENTS_IN_METRICS = 200  # of templates
MAX_ARMS_IN_METRICS = 1_000
MAX_ARMS_IN_ALL_METRICS = 5_000
MAX_PAIRS_IN_ALL_METRICS = 2_000  # of an arm and a goal or watched metric

MAX_BATCH_BYTES = 256 << 20
MAX_KAFKA_VALUE_BYTES = 900_000  # fits Kafka's default message size

MAX_REQUEST_BYTES = 512 << 10
MAX_HEADER_BYTES = 64 << 10
MAX_PIPELINED_REQUESTS = 1000
MAX_SERVE_PROCESSES = 64
MAX_SENT_EVENT_BYTES = 900_000  # fits Kafka's default message size
MAX_PARSED_POLICIES = 4096  # in a selector, beside those that its config names
MAX_QUEUED_BYTES = 64 << 20
