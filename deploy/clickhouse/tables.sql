-- The tables that agents ship to. For one server, run this in the database `tracer`. For a cluster, run it in
-- `tracer_shard` on every shard, and then cluster.sql.
--
-- Times are Unix nanoseconds and durations are nanoseconds. -1 and '' mean unknown. A batch may arrive twice, and
-- counts once under FINAL.

-- One rank's part in a collective, a send or a receive.
CREATE TABLE IF NOT EXISTS calls (
    job String,
    process UInt64,
    time Int64,
    minute DateTime DEFAULT toDateTime(intDiv(time, 60000000000) * 60),
    member UInt64,
    communicator UInt64,
    series String,
    seq Int64,
    kind String,
    elements Int64,
    dtype String,
    op String,
    root Int64,
    peer Int64,
    after String,
    bytes UInt64,
    duration UInt64
) ENGINE = ReplacingMergeTree PARTITION BY toYYYYMMDD(minute) ORDER BY (job, minute, series, member, time);

-- About one second of one process.
CREATE TABLE IF NOT EXISTS intervals (
    job String,
    process UInt64,
    time Int64,
    minute DateTime DEFAULT toDateTime(intDiv(time, 60000000000) * 60),
    first Int64,
    last Int64,
    longest_pause UInt64,
    blocked UInt64,
    run_queue Int64
) ENGINE = ReplacingMergeTree PARTITION BY toYYYYMMDD(minute) ORDER BY (job, minute, process, time);

-- One optimizer step, which ends at `time`.
CREATE TABLE IF NOT EXISTS steps (
    job String,
    process UInt64,
    time Int64,
    minute DateTime DEFAULT toDateTime(intDiv(time, 60000000000) * 60),
    duration UInt64,
    data_wait UInt64,
    forward UInt64,
    backward UInt64,
    optimizer UInt64,
    synchronization UInt64,
    run_queue Int64,
    throttled Int64
) ENGINE = ReplacingMergeTree PARTITION BY toYYYYMMDD(minute) ORDER BY (job, minute, process, time);

-- A snapshot, a gap, a failed call, a sample of the task queue, or a rank's facts since its last such note, as JSON.
CREATE TABLE IF NOT EXISTS notes (
    job String,
    process UInt64,
    time Int64,
    minute DateTime DEFAULT toDateTime(intDiv(time, 60000000000) * 60),
    kind String,
    note String,
    digest UInt64 DEFAULT cityHash64(note)
) ENGINE = ReplacingMergeTree PARTITION BY toYYYYMMDD(minute) ORDER BY (job, time, process, digest);

-- The latest state of each process, as JSON: its labels, clocks and communicators.
CREATE TABLE IF NOT EXISTS processes (
    job String,
    process UInt64,
    time Int64,
    minute DateTime DEFAULT toDateTime(intDiv(time, 60000000000) * 60),
    version UInt64 DEFAULT toUInt64(time),
    host String,
    pid UInt64,
    state String
) ENGINE = ReplacingMergeTree(version) PARTITION BY toYYYYMMDD(minute) ORDER BY (job, process);
