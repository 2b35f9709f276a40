//! The Prometheus metrics.

use std::io;

use prometheus::TextEncoder;
use prometheus::proto::{
    Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType,
};
use wirefs_transport::server::LoopCounters;

use super::meter::{Labels, Series};
use super::{ClusterStatus, Load, MemberStatus, Watch};
use crate::server::Running;

const NANOSECONDS: f64 = 1e9;

type Pairs = Vec<(&'static str, String)>;

pub(super) fn text(running: &Running) -> io::Result<String> {
    let mut page = Page::default();
    page.calls(&running.service.watch);
    page.load(&Load::of(running));
    page.loops(running);
    running.membership.iter().for_each(|it| page.cluster(&ClusterStatus::of(&it.view)));
    let refusals = running.service.access.refusals();
    let refusals = refusals.map(|(reason, count)| (vec![("reason", reason.into())], count as f64));
    page.counter("refusals_total", "Calls refused by the exports.", refusals);
    let version = vec![("version", env!("CARGO_PKG_VERSION").into())];
    page.gauge("build_info", "The version of the server.", [(version, 1.0)]);
    page.encode()
}

#[derive(Default)]
pub(super) struct Page(Vec<MetricFamily>);

impl Page {
    pub fn encode(&self) -> io::Result<String> {
        TextEncoder::new().encode_to_string(&self.0).map_err(io::Error::other)
    }

    pub fn calls(&mut self, watch: &Watch) {
        let totals = watch.totals();
        let pairs = |labels: &Labels| {
            let Labels { export, transport, operation } = labels.clone();
            vec![
                ("export", export),
                ("operation", operation.into()),
                ("transport", transport.into()),
            ]
        };
        let each = |value: fn(&Series) -> u64| {
            totals.iter().map(move |(labels, series)| (pairs(labels), value(series) as f64))
        };
        self.counter("operations_total", "Calls answered.", each(|series| series.calls));
        self.counter("errors_total", "Calls answered with an error.", each(|series| series.errors));
        let moved = each(|series| series.bytes).filter(|(_, bytes)| *bytes > 0.0);
        self.counter("bytes_total", "File data read, written or copied.", moved);
        let latencies = totals.iter().map(|(labels, series)| {
            let mut metric = labelled(pairs(labels));
            metric.set_histogram(histogram(series));
            metric
        });
        let help = "Time from the start of a call until its reply is ready.";
        self.family("operation_duration_seconds", help, MetricType::HISTOGRAM, latencies);
    }

    fn load(&mut self, load: &Load) {
        let connections = [("tcp", load.tcp_connections), ("rdma", load.rdma_connections)];
        let connections = connections.map(|(name, n)| (vec![("transport", name.into())], n as f64));
        self.gauge("connections", "Open connections.", connections);
        for (name, help, value) in [
            ("rdma_credits", "RDMA credits that clients hold.", load.credits),
            ("clients", "NFSv4 clients with a lease.", load.clients),
            ("sessions", "NFSv4 sessions.", load.sessions),
            ("slots", "Slots of all NFSv4 sessions.", load.slots),
            ("open_files", "Files that NFSv4 clients hold open.", load.opens),
            ("locks", "Byte-range locks held.", load.locks),
            ("delegations", "Files delegated to clients.", load.delegations),
            ("layouts", "Files on which clients hold a layout.", load.layouts),
            ("in_grace", "1 while clients may reclaim their state.", load.in_grace.into()),
            ("pool_bytes", "Memory in buffer pools.", load.pool_bytes),
            ("pool_limit_bytes", "The most that buffer pools may take.", load.pool_limit_bytes),
            ("workers", "Threads for calls that must wait.", load.workers),
            ("descriptors", "File descriptors that the store holds.", load.descriptors),
        ] {
            self.gauge(name, help, [(Vec::new(), value as f64)]);
        }
    }

    fn cluster(&mut self, cluster: &ClusterStatus) {
        let help = "1 while this member is the metadata server.";
        self.gauge("cluster_leading", help, [(Vec::new(), f64::from(cluster.leading))]);
        self.gauge(
            "cluster_term",
            "Counts the changes of leader.",
            [(Vec::new(), cluster.term.into())],
        );
        let named = |member: &MemberStatus| vec![("member", member.busy.name.clone())];
        let standings = cluster.members.iter().map(|member| {
            let role = if member.is_leader { "leader" } else { "standby" };
            let labels = vec![("role", role.into()), ("standing", member.standing.clone())];
            ([named(member), labels].concat(), 1.0)
        });
        self.gauge("cluster_member", "1 for each member.", standings);
        let mut add = |name, help, value: fn(&MemberStatus) -> u64| {
            self.counter(
                name,
                help,
                cluster.members.iter().map(|it| (named(it), value(it) as f64)),
            );
        };
        add("cluster_operations_total", "Calls that a member has answered.", |it| it.operations);
        add("cluster_read_bytes_total", "File data that a member has read.", |it| it.read_bytes);
        add("cluster_written_bytes_total", "File data that a member has written.", |it| {
            it.written_bytes
        });
    }

    fn loops(&mut self, running: &Running) {
        let mut add = |name, help, unit: f64, value: fn(&LoopCounters) -> u64| {
            let each = running.loops.iter().enumerate().map(|(index, counters)| {
                (vec![("loop", index.to_string())], value(counters) as f64 / unit)
            });
            self.counter(name, help, each);
        };
        add("loop_calls_total", "Calls received.", 1.0, |it| it.calls.get());
        add("loop_parked_calls_total", "Calls handed to a worker.", 1.0, |it| {
            it.parked_calls.get()
        });
        let help = "Reads and writes that completed through io_uring.";
        add("loop_ring_transfers_total", help, 1.0, |it| it.ring_transfers.get());
        let help = "Calls that had no room to wait, and were told to try later.";
        add("loop_shed_calls_total", help, 1.0, |it| it.shed_calls.get());
        let help = "RDMA connections that were refused or ended in an error.";
        add("rdma_failures_total", help, 1.0, |it| it.rdma_failures.get());
        let help = "Asynchronous events of RDMA devices.";
        add("rdma_events_total", help, 1.0, |it| it.rdma_events.get());
        let help = "Memory registered or deregistered on a loop's thread.";
        add("loop_registrations_total", help, 1.0, |it| it.registrations.get());
        add("loop_allocations_total", "Heap allocations.", 1.0, |it| it.allocations.get());
        let help = "Locks taken that other cores share.";
        add("loop_shared_locks_total", help, 1.0, |it| it.shared_locks.get());
        let help = "Time that calls waited for a worker.";
        add("queue_seconds_total", help, NANOSECONDS, |it| it.queue_ns.get());
        let help = "Time that workers spent on calls, mostly waiting for the disk.";
        add("disk_seconds_total", help, NANOSECONDS, |it| it.worker_ns.get());
        let help = "Time spent waiting for the network within a call or a reply.";
        add("wire_seconds_total", help, NANOSECONDS, |it| it.wire_ns.get());
    }

    fn counter(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (Pairs, f64)>) {
        let metrics = samples.into_iter().map(|(pairs, value)| {
            let (mut metric, mut counter) = (labelled(pairs), Counter::default());
            counter.set_value(value);
            metric.set_counter(counter);
            metric
        });
        self.family(name, help, MetricType::COUNTER, metrics);
    }

    fn gauge(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (Pairs, f64)>) {
        let metrics = samples.into_iter().map(|(pairs, value)| {
            let (mut metric, mut gauge) = (labelled(pairs), Gauge::default());
            gauge.set_value(value);
            metric.set_gauge(gauge);
            metric
        });
        self.family(name, help, MetricType::GAUGE, metrics);
    }

    fn family(
        &mut self,
        name: &str,
        help: &str,
        kind: MetricType,
        metrics: impl Iterator<Item = Metric>,
    ) {
        let metrics: Vec<Metric> = metrics.collect();
        if metrics.is_empty() {
            return;
        }
        let mut family = MetricFamily::default();
        family.set_name(format!("wirefs_{name}"));
        family.set_help(help.to_owned());
        family.set_field_type(kind);
        family.set_metric(metrics);
        self.0.push(family);
    }
}

fn labelled(pairs: Pairs) -> Metric {
    let pair = |(name, value): (&str, String)| {
        let mut pair = LabelPair::default();
        pair.set_name(name.to_owned());
        pair.set_value(value);
        pair
    };
    Metric::from_label(pairs.into_iter().map(pair).collect())
}

fn histogram(series: &Series) -> Histogram {
    let mut count = 0;
    let mut buckets = Vec::new();
    for (index, calls) in series.buckets.into_iter().enumerate() {
        count += calls;
        let Some(end) = Series::bucket_end(index) else { break };
        let mut bucket = Bucket::default();
        bucket.set_upper_bound(end.as_micros() as f64 / 1e6);
        bucket.set_cumulative_count(count);
        buckets.push(bucket);
    }
    let mut histogram = Histogram::default();
    histogram.set_sample_count(count);
    histogram.set_sample_sum(series.nanoseconds as f64 / NANOSECONDS);
    histogram.set_bucket(buckets);
    histogram
}
