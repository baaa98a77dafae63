-- Run this in the database `tracer` on each server that agents or `tracer analyze` talk to. It expects a cluster named
-- `tracer` under <remote_servers>, whose shards have tables.sql in `tracer_shard`.
--
-- Keep the sharding keys: a batch that is sent again must reach the same shard, and so must all ranks of a collective.

CREATE TABLE IF NOT EXISTS calls AS tracer_shard.calls
ENGINE = Distributed(tracer, tracer_shard, calls, cityHash64(job, communicator, seq));

CREATE TABLE IF NOT EXISTS intervals AS tracer_shard.intervals
ENGINE = Distributed(tracer, tracer_shard, intervals, process);

CREATE TABLE IF NOT EXISTS steps AS tracer_shard.steps
ENGINE = Distributed(tracer, tracer_shard, steps, process);

CREATE TABLE IF NOT EXISTS notes AS tracer_shard.notes
ENGINE = Distributed(tracer, tracer_shard, notes, process);

CREATE TABLE IF NOT EXISTS processes AS tracer_shard.processes
ENGINE = Distributed(tracer, tracer_shard, processes, process);
