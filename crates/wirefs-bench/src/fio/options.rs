//! fio's options: those that wirefs honours, and what each one sets.

use super::endings::{ERROR_KINDS, REACHES};
use super::job::{IoEngine, Job};
use super::values::{Parsed, Value};
use crate::choices::FileOrder;
use crate::workload::{Durability, Pattern};

/// One of fio's options.
pub struct OptionSpec {
    /// Its name, and then its aliases.
    pub names: &'static [&'static str],
    /// A word for its value. Empty for a switch that needs none.
    pub value_name: &'static str,
    /// What it does, in a line.
    pub help: &'static str,
    pub(super) set: fn(&mut Job, &mut Value) -> Parsed<()>,
}

macro_rules! options {
    ($($($name:literal)|+, $value_name:literal, $help:literal,
       |$job:ident, $value:ident| $effect:expr;)*) => {
        &[$(OptionSpec {
            names: &[$($name),+],
            value_name: $value_name,
            help: $help,
            set: |$job, $value| {
                $effect;
                Ok(())
            },
        }),*]
    };
}

/// The options that wirefs honours.
pub const OPTIONS: &[OptionSpec] = options! {
    "name", "NAME", "Start a job; options before the first one apply to all",
        |job, value| job.load.name = value.text()?.into();
    "description", "TEXT", "A note that the JSON report repeats",
        |_job, value| value.text()?;
    "rw" | "readwrite", "PATTERN", "read, write, randread, randwrite, rw or randrw, with :N to skip or run on [default: read]",
        |job, value| pattern(job, value)?;
    "bs" | "blocksize", "SIZE", "Bytes per operation [default: 4k]",
        |job, value| update(&mut job.block_sizes, value.pair(Value::block_size_of)?, |sizes| sizes);
    "bsrange" | "blocksize_range", "A-B", "Operations of any multiple of A up to B",
        |job, value| update(&mut job.varied_sizes, value.pair(Value::block_range_of)?, Some);
    "bssplit", "SIZE/%:...", "Operations of these sizes, in these shares",
        |job, value| update(&mut job.varied_sizes, value.pair(Value::block_split_of)?, Some);
    "blockalign" | "ba", "SIZE", "What random offsets are a multiple of [default: the least block]",
        |job, value| update(&mut job.load.align_bytes, value.pair(Value::size_of)?, non_zero);
    "size", "SIZE", "Bytes that each stream covers, or a percentage [default: the file's size, or 256M]",
        |job, value| size(job, value)?;
    "filesize", "SIZE", "The size of each file, or a range A-B; size is then the bytes to move",
        |job, value| job.load.file_bytes = Some(value.range_of(value.text()?)?).filter(|it| *it.end() > 0);
    "iodepth", "N", "Operations in flight in each stream [default: 1]",
        |job, value| job.load.depth = value.count()?;
    "numjobs", "N", "Streams, each with its own thread [default: 1]",
        |job, value| job.load.streams = value.count()?;
    "ioengine", "ENGINE", "psync, io_uring, libaio or posixaio; a URL always uses our client",
        |job, value| job.engine = Some(value.choice(ENGINES)?);
    "direct", "0|1", "Go past this host's page cache",
        |job, value| job.load.direct = value.switch()?;
    "buffered", "0|1", "The opposite of direct",
        |job, value| job.load.direct = !value.switch()?;
    "runtime" | "timeout", "TIME", "Stop after this long",
        |job, value| job.load.runtime = Some(value.time()?).filter(|time| !time.is_zero());
    "time_based", "", "Go round the file until runtime ends",
        |job, value| job.load.time_based = value.switch()?;
    "ramp_time", "TIME", "Run this long before measuring",
        |job, value| job.load.ramp = value.time()?;
    "startdelay", "TIME", "Wait this long before starting",
        |job, value| job.load.start_delay = value.time()?;
    "directory", "PATH:...", "The folders, within the target, that the streams take in turn",
        |job, value| job.load.directories = value.paths()?;
    "filename", "PATH:...", "Files for all streams; a write job overwrites them",
        |job, value| job.load.filenames = value.paths()?;
    "filename_format", "FORMAT", "The names of new files [default: $jobname.$jobnum.$filenum]",
        |job, value| job.load.name_format = plain_name(value.text()?)?;
    "nrfiles" | "nr_files", "N", "Files for each stream, which share size [default: 1]",
        |job, value| job.load.files = value.count()?;
    "file_service_type", "ORDER", "roundrobin, random or sequential, with :N operations a turn",
        |job, value| file_order(job, value)?;
    "allow_file_create", "0|1", "Make the files that are missing [default: 1]",
        |job, value| job.load.may_create = value.switch()?;
    "create_only", "0|1", "Only fill the files, and keep them",
        |job, value| job.load.create_only = value.switch()?;
    "verify", "KIND", "Check what is read, or read back what was written; every kind compares each byte",
        |job, value| job.load.verifies = value.choice(VERIFY_KINDS)?;
    "do_verify", "0|1", "Read back what was written [default: 1]",
        |job, value| job.load.reads_back = value.switch()?;
    "verify_only", "0|1", "Write nothing, and check the files that an earlier run kept",
        |job, value| job.verify_only = value.switch()?;
    "verify_pattern", "BYTES", "What verify writes: 0xDIGITS or \"TEXT\"",
        |job, value| (job.load.verify_pattern, job.load.verifies) = (value.bytes()?, true);
    "random_distribution", "KIND", "random, zipf:THETA, pareto:POWER, normal:PERCENT or zoned:%/%:...",
        |job, value| job.load.distribution = value.distribution()?;
    "percentage_random", "PERCENT", "The share of a random job that does not follow on [default: 100]",
        |job, value| job.load.random_percent = percent(value)?;
    "thinktime", "TIME", "Pause this long, in microseconds, after some operations",
        |job, value| job.load.think_time = value.time_in(1)?;
    "thinktime_blocks", "N", "After how many [default: 1]",
        |job, value| job.load.think_blocks = value.size()?.max(1);
    "rate_process", "KIND", "How a rate spaces the operations: linear or poisson",
        |job, value| job.load.is_poisson = value.choice(&[("linear", false), ("poisson", true)])?;
    "rate_min" | "ratemin", "SIZE", "Fail if a stream has moved fewer bytes a second",
        |job, value| update(&mut job.load.least_bytes_per_second, value.pair(Value::size_of)?, non_zero);
    "buffer_compress_percentage", "PERCENT", "The share of zeros in what is written",
        |job, value| job.load.compressible_percent = percent(value)?;
    "dedupe_percentage", "PERCENT", "The share of written blocks that repeat another",
        |job, value| job.load.dedupe.percent = percent(value)?;
    "dedupe_mode", "KIND", "They repeat the block before them, or one of a working_set [default: repeat]",
        |job, value| job.dedupes_working_set = value.choice(&[("repeat", false), ("working_set", true)])?;
    "dedupe_working_set_percentage", "PERCENT", "The working set's share of a file [default: 5]",
        |job, value| job.working_set_percent = percent(value)?;
    "dedupe_global", "0|1", "Share the working sets with the other jobs that have this",
        |job, value| job.dedupe_global = value.switch()?;
    "flow", "WEIGHT", "Keep the operations of the jobs that have this in proportion",
        |job, value| job.load.flow.weight = value.count()?;
    "flow_id", "N", "Which flow the job is part of",
        |job, value| job.load.flow.id = value.size()?;
    "flow_sleep", "TIME", "Pause this long, in microseconds, when ahead of the flow",
        |job, value| job.load.flow.sleep = value.time_in(1)?;
    "latency_target", "TIME", "Find the greatest depth that keeps this latency, in microseconds",
        |job, value| job.load.latency_target.latency = value.time_in(1)?;
    "latency_window", "TIME", "Try each depth this long, in microseconds",
        |job, value| job.load.latency_target.window = value.time_in(1)?;
    "latency_percentile", "PERCENT", "The share of operations that must keep it [default: 100]",
        |job, value| job.load.latency_target.percentile = percentiles(value.text()?)?[0];
    "latency_run", "0|1", "Go on once that depth is found",
        |job, value| job.load.latency_target.keeps_running = value.switch()?;
    "max_latency", "TIME", "Fail if an operation takes longer, in microseconds",
        |job, value| job.load.most_latency = Some(value.time_in(1)?).filter(|time| !time.is_zero());
    "steadystate" | "ss", "KIND:LIMIT", "Stop once iops, bw, iops_slope or bw_slope stays within a number or a percentage",
        |job, value| job.load.steady_state.criterion = Some(value.criterion()?);
    "steadystate_duration" | "ss_dur", "TIME", "For how long it must",
        |job, value| job.load.steady_state.window = value.time()?;
    "steadystate_ramp_time" | "ss_ramp", "TIME", "Run this long before looking",
        |job, value| job.load.steady_state.ramp = value.time()?;
    "fill_device" | "fill_fs", "0|1", "Write until the file system is full",
        |job, value| job.load.fills_device = value.switch()?;
    "continue_on_error", "KIND", "Count EIO and wrong contents, and go on: none, read, write, io, verify or all",
        |job, value| job.load.tolerance.continues = value.choice(ERROR_KINDS)?;
    "ignore_error", "R:R,W:W,V", "Go on after these errors of reads, writes and verifying",
        |job, value| job.load.tolerance.ignored = value.errno_lists()?;
    "wait_for", "NAME", "Start when that earlier job has ended",
        |job, value| job.load.waits_for = Some(value.text()?.into());
    "offset", "SIZE", "Where in the file to start",
        |job, value| job.load.offset_bytes = value.size()?;
    "offset_increment", "SIZE", "How much further on each stream starts",
        |job, value| job.load.offset_step_bytes = value.size()?;
    "io_size" | "io_limit", "SIZE", "Bytes to move, if not size",
        |job, value| job.load.io_bytes = non_zero(value.size()?);
    "number_ios", "N", "Stop after this many operations",
        |job, value| job.load.most_operations = non_zero(value.size()?);
    "loops", "N", "Repeat the job",
        |job, value| job.load.loops = value.size()?.max(1);
    "rwmixread", "PERCENT", "The share of reads in a mix [default: 50]",
        |job, value| job.load.read_percent = percent(value)?;
    "rwmixwrite", "PERCENT", "The share of writes in a mix",
        |job, value| job.load.read_percent = 100 - percent(value)?;
    "rate", "SIZE", "The most bytes a second in each direction",
        |job, value| update(&mut job.load.bytes_per_second, value.pair(Value::size_of)?, non_zero);
    "rate_iops", "N", "The most operations a second in each direction",
        |job, value| update(&mut job.load.operations_per_second, value.pair(Value::size_of)?, non_zero);
    "end_fsync" | "fsync_on_close", "0|1", "Sync at the end, within the measured time",
        |job, value| job.load.end_fsync = value.switch()?;
    "fsync", "N", "Sync after every N writes",
        |job, value| sync_every(job, value.size()?, Durability::DataAndMetadata);
    "fdatasync", "N", "Sync the data after every N writes",
        |job, value| sync_every(job, value.size()?, Durability::Data);
    "sync", "KIND", "Make each write stable: none, sync or dsync",
        |job, value| job.load.synchronous = value.choice(SYNC_KINDS)?;
    "invalidate", "0|1", "Drop the file from this host's cache first [default: 1]",
        |job, value| job.load.invalidate = value.switch()?;
    "fadvise_hint", "0|1", "Tell the kernel the pattern [default: 1]",
        |job, value| job.load.advise = value.switch()?;
    "fallocate", "KIND", "Reserve a new local file's space: native, posix or none",
        |job, value| job.load.preallocate = value.choice(ALLOCATIONS)?;
    "overwrite", "0|1", "Fill the file first, so that writes overwrite",
        |job, value| job.load.overwrite = value.switch()?;
    "unlink", "0|1", "Remove the files that the job made [default: 1]",
        |job, value| job.load.keep_files = !value.switch()?;
    "norandommap", "", "Let random operations repeat blocks within a pass",
        |job, value| job.load.repeat_blocks = value.switch()?;
    "randrepeat", "0|1", "Use the same random order in every run [default: 1]",
        |job, value| if !value.switch()? { job.load.seed = fastrand::u64(..) };
    "randseed", "N", "The seed of the random order",
        |job, value| job.load.seed = value.size()?;
    "zero_buffers", "", "Write zeros instead of random data",
        |job, value| job.load.zero_data = value.switch()?;
    "thread" | "threads", "", "Run streams as threads, as wirefs always does",
        |_job, value| value.switch()?;
    "stonewall" | "wait_for_previous", "", "Wait for the earlier jobs, and start a new group",
        |job, value| job.stonewall = value.switch()?;
    "new_group", "", "Start a new group",
        |job, value| job.new_group = value.switch()?;
    "group_reporting", "", "Report the group as one",
        |job, value| job.load.group_reporting = value.switch()?;
    "exitall", "", "When a stream ends, stop the others",
        |job, value| job.load.stops_others = value.switch()?;
    "exit_what", "KIND", "Those of its group, those up to the next stonewall, or all [default: group]",
        |job, value| job.load.stop_reach = value.choice(REACHES)?;
    "percentile_list", "A:B:...", "The latency percentiles to report",
        |job, value| job.percentiles = Some(percentiles(value.text()?)?);
    "kb_base", "1000|1024", "What k means; KiB means the other [default: 1024]",
        |job, value| job.kb_base = value.choice(&[("1024", 1024), ("1000", 1000)])?;
};

/// Options that tune fio itself or its reports. Without them the target gets the same operations,
/// so they give a warning, where any other unknown option stops the run.
#[rustfmt::skip]
pub const IGNORED_OPTIONS: &[&str] = &[
    "allrandrepeat", "bwavgtime", "clat_percentiles", "clocksource", "cpumask", "cpus_allowed",
    "cpus_allowed_policy", "create_fsync", "create_serialize", "disable_bw", "disable_clat",
    "disable_bw_measurement", "disable_lat", "disable_slat", "disk_util", "eta", "eta-newline",
    "exitall_on_error", "fixedbufs", "gtod_reduce", "hipri", "iodepth_batch",
    "iodepth_batch_complete", "iodepth_batch_complete_max", "iodepth_batch_complete_min",
    "iodepth_batch_submit", "iomem", "iomem_align", "iopsavgtime", "lat_percentiles",
    "log_avg_msec", "log_hist_msec", "mem", "nice", "numa_cpu_nodes", "numa_mem_policy",
    "per_job_logs", "random_generator", "refill_buffers", "registerfiles", "scramble_buffers",
    "significant_figures", "slat_percentiles", "sqthread_poll", "status-interval",
    "unified_rw_reporting", "unit_base", "write_bw_log", "write_hist_log", "write_iops_log",
    "write_lat_log", "log_offset", "log_prio", "io_submit_mode", "iodepth_low", "openfiles",
    "create_on_open", "error_dump", "verify_async", "verify_async_cpus", "verify_backlog",
    "verify_backlog_batch", "verify_dump", "verify_fatal", "verify_interval", "verify_state_save",
    "prio", "prioclass", "gtod_cpu", "rate_cycle", "softrandommap", "thinktime_spin", "write_hint",
    "hugepage-size", "log_compression", "log_entries", "log_hist_coarseness", "log_max_value",
    "log_store_compressed", "log_unix_epoch", "userspace_reap", "verify_offset",
];

const PATTERNS: &[(&str, Pattern)] = &[
    ("read", Pattern::Read),
    ("write", Pattern::Write),
    ("randread", Pattern::RandomRead),
    ("randwrite", Pattern::RandomWrite),
    ("rw", Pattern::ReadWrite),
    ("readwrite", Pattern::ReadWrite),
    ("randrw", Pattern::RandomReadWrite),
];

const ENGINES: &[(&str, IoEngine)] = &[
    ("psync", IoEngine::Blocking),
    ("sync", IoEngine::Blocking),
    ("pvsync", IoEngine::Blocking),
    ("pvsync2", IoEngine::Blocking),
    ("io_uring", IoEngine::IoUring),
    ("libaio", IoEngine::LinuxAio),
    ("posixaio", IoEngine::PosixAio),
];

const SYNC_KINDS: &[(&str, Option<Durability>)] = &[
    ("none", None),
    ("0", None),
    ("sync", Some(Durability::DataAndMetadata)),
    ("1", Some(Durability::DataAndMetadata)),
    ("dsync", Some(Durability::Data)),
];

#[rustfmt::skip]
const VERIFY_KINDS: &[(&str, bool)] = &[
    ("0", false), ("null", false), ("md5", true), ("crc7", true), ("crc16", true), ("crc32", true),
    ("crc32c", true), ("crc32c-intel", true), ("crc64", true), ("xxhash", true), ("sha1", true),
    ("sha256", true), ("sha512", true), ("sha3-224", true), ("sha3-256", true), ("sha3-384", true),
    ("sha3-512", true), ("meta", true), ("pattern", true),
];

const FILE_ORDERS: &[(&str, FileOrder)] = &[
    ("roundrobin", FileOrder::RoundRobin),
    ("random", FileOrder::Random),
    ("sequential", FileOrder::Sequential),
];

const ALLOCATIONS: &[(&str, bool)] =
    &[("native", true), ("posix", true), ("1", true), ("none", false), ("0", false)];

fn non_zero(number: u64) -> Option<u64> {
    (number > 0).then_some(number)
}

fn update<T, G>(pair: &mut [T; 2], given: [Option<G>; 2], convert: fn(G) -> T) {
    for (place, number) in pair.iter_mut().zip(given) {
        if let Some(number) = number {
            *place = convert(number);
        }
    }
}

fn percent(value: &mut Value) -> Parsed<u64> {
    Some(value.size()?).filter(|&share| share <= 100).ok_or_else(|| "must be from 0 to 100".into())
}

fn sync_every(job: &mut Job, writes: u64, durability: Durability) {
    if writes > 0 {
        job.load.sync_every = Some((writes, durability));
    } else {
        job.load.sync_every.take_if(|(_, earlier)| *earlier == durability);
    }
}

fn pattern(job: &mut Job, value: &mut Value) -> Parsed<()> {
    let (pattern, modifier) = value.modified_choice(PATTERNS)?;
    (job.load.pattern, job.load.run_length, job.load.skip_bytes) = (pattern, 1, 0);
    let Some(modifier) = modifier else { return Ok(()) };
    if pattern.is_random() {
        job.load.run_length = value.size_of(&modifier)?.max(1);
    } else {
        let (sign, digits) =
            modifier.strip_prefix('-').map_or((1, &*modifier), |digits| (-1, digits));
        job.load.skip_bytes =
            sign * i64::try_from(value.size_of(digits)?).or(Err("is too large"))?;
    }
    Ok(())
}

fn size(job: &mut Job, value: &mut Value) -> Parsed<()> {
    (job.load.size_bytes, job.load.size_percent) =
        match value.text()?.strip_suffix('%').map(str::parse) {
            Some(Ok(percent @ 1..=100)) => (None, percent),
            Some(_) => return Err("a percentage must be from 1 to 100".into()),
            None => (non_zero(value.size()?), 100),
        };
    Ok(())
}

fn file_order(job: &mut Job, value: &mut Value) -> Parsed<()> {
    let (order, turn) = value.modified_choice(FILE_ORDERS)?;
    (job.load.file_order, job.load.file_turn) =
        (order, value.size_of(turn.as_deref().unwrap_or("1"))?.max(1));
    Ok(())
}

fn plain_name(text: &str) -> Parsed<String> {
    if text.contains('/') {
        Err("wirefs takes no slash here; use directory".into())
    } else {
        Ok(text.into())
    }
}

fn percentiles(text: &str) -> Parsed<Vec<f64>> {
    let one = |part: &str| part.parse().ok().filter(|share| *share > 0.0 && *share <= 100.0);
    let list: Option<_> = text.split(':').map(one).collect();
    list.ok_or_else(|| "must be numbers above 0 and up to 100, with colons between".into())
}
