//! The threads that run one loop's parked calls. Clients take turns, and none gets every worker.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use wirefs_sys::Patience;
use wirefs_sys::buffer::Buffer;
use wirefs_sys::sync::LocalMutex;

use super::event_loop::SWEEP_INTERVAL;
use super::{Call, LoopCounters, Peer, Reply, Service, Step, Wait};

/// Workers of one loop. They start on demand.
const WORKERS_LIMIT: usize = 48;
/// Of those, how many one client address may occupy.
const WORKERS_PER_CLIENT_LIMIT: usize = 32;
/// A worker ends after this long without work.
const WORKER_LINGER: Duration = Duration::from_secs(3);
/// Brief calls are answered once this many, or this many bytes of them, have run.
const BRIEF_CALLS_PER_WAKE: usize = 16;
const BRIEF_BYTES_PER_WAKE: usize = 256 << 10;

pub(super) struct Job<S: Service> {
    pub buffer: Buffer,
    pub range: Range<usize>,
    pub reply: Reply,
    pub progress: S::Progress,
    pub tag: usize,
    /// As it first parked.
    pub parked_as: Wait,
    pub parked_at: Instant,
}

pub(super) struct Finished {
    pub tag: usize,
    pub reply: Option<Reply>,
    pub parked_as: Wait,
    pub call_bytes: usize,
}

/// What one connection and the workers pass to each other.
pub(super) struct Mailbox<S: Service> {
    peer: Peer,
    pub is_closed: AtomicBool,
    mail: LocalMutex<Mail<S>>,
}

struct Mail<S: Service> {
    brief: VecDeque<Job<S>>,
    /// Whether a worker has been asked to empty `brief`.
    has_worker: bool,
    finished: VecDeque<Finished>,
    connection: Option<Waker>,
}

impl<S: Service> Mailbox<S> {
    pub fn new(peer: Peer) -> Self {
        let (brief, finished) = (VecDeque::new(), VecDeque::new());
        Self {
            peer,
            is_closed: AtomicBool::new(false),
            mail: LocalMutex::new(Mail { brief, has_worker: false, finished, connection: None }),
        }
    }

    /// Moves finished calls to `empty`, and has `waker` woken for the next.
    pub fn collect(&self, empty: &mut VecDeque<Finished>, waker: &Waker) {
        let mut mail = self.mail.lock();
        std::mem::swap(&mut mail.finished, empty);
        if !mail.connection.as_ref().is_some_and(|known| known.will_wake(waker)) {
            mail.connection = Some(waker.clone());
        }
    }

    pub fn wake(&self) {
        let connection = self.mail.lock().connection.take();
        connection.into_iter().for_each(Waker::wake);
    }
}

/// A long call, or with none, a request to empty the mailbox's brief calls.
struct Task<S: Service> {
    mailbox: Arc<Mailbox<S>>,
    job: Option<Job<S>>,
}

struct Client<S: Service> {
    tasks: VecDeque<Task<S>>,
    running: usize,
    has_turn: bool,
}

struct Queue<S: Service> {
    clients: FxHashMap<IpAddr, Client<S>>,
    /// Clients that have a task and may have another worker, in the order of their turns.
    turns: VecDeque<IpAddr>,
    threads: usize,
    sleeping: usize,
    /// Workers that have been woken or started, and have not yet looked for a task.
    coming: usize,
    is_stopping: bool,
}

impl<S: Service> Queue<S> {
    fn update(&mut self, address: IpAddr, change: impl FnOnce(&mut Client<S>)) {
        let new_client = || Client { tasks: VecDeque::new(), running: 0, has_turn: false };
        let client = self.clients.entry(address).or_insert_with(new_client);
        change(client);
        if !client.has_turn && !client.tasks.is_empty() && client.running < WORKERS_PER_CLIENT_LIMIT
        {
            client.has_turn = true;
            self.turns.push_back(address);
        }
    }

    fn next_task(&mut self) -> Option<Task<S>> {
        let (address, mut task) = (self.turns.pop_front()?, None);
        self.update(address, |client| {
            task = client.tasks.pop_front();
            client.running += 1;
            client.has_turn = false;
        });
        task
    }
}

pub(super) struct Workers<S: Service> {
    pub service: Arc<S>,
    pub counters: Arc<LoopCounters>,
    queue: LocalMutex<Queue<S>>,
    has_task: Condvar,
    worker_ended: Condvar,
}

impl<S: Service> Workers<S> {
    pub fn new(service: Arc<S>, counters: Arc<LoopCounters>) -> Arc<Self> {
        let (clients, turns) = (FxHashMap::default(), VecDeque::new());
        let queue =
            Queue { clients, turns, threads: 0, sleeping: 0, coming: 0, is_stopping: false };
        let (has_task, worker_ended) = (Condvar::new(), Condvar::new());
        Arc::new(Self { service, counters, queue: LocalMutex::new(queue), has_task, worker_ended })
    }

    pub fn submit_long(self: &Arc<Self>, mailbox: &Arc<Mailbox<S>>, job: Job<S>) {
        self.submit(Task { mailbox: mailbox.clone(), job: Some(job) });
    }

    pub fn submit_brief(self: &Arc<Self>, mailbox: &Arc<Mailbox<S>>, jobs: &mut VecDeque<Job<S>>) {
        let mut mail = mailbox.mail.lock();
        mail.brief.append(jobs);
        if !std::mem::replace(&mut mail.has_worker, true) {
            drop(mail);
            self.submit(Task { mailbox: mailbox.clone(), job: None });
        }
    }

    /// Waits, until `deadline` at most, for the workers to finish what is queued and end.
    pub fn stop(&self, deadline: Instant) {
        let mut queue = self.queue.lock();
        queue.is_stopping = true;
        self.has_task.notify_all();
        let patience = deadline.saturating_duration_since(Instant::now());
        drop(self.worker_ended.wait_timeout_while(queue, patience, |queue| queue.threads > 0));
    }

    fn submit(self: &Arc<Self>, task: Task<S>) {
        let mut queue = self.queue.lock();
        queue.update(task.mailbox.peer.address.ip(), |client| client.tasks.push_back(task));
        self.call_worker(queue);
    }

    /// Gets one more worker moving if a task waits. That worker does the same before it starts on
    /// its task, so a burst that one worker can clear wakes few.
    fn call_worker(self: &Arc<Self>, mut queue: MutexGuard<'_, Queue<S>>) {
        if queue.turns.is_empty() || queue.coming > 0 {
            return;
        }
        if queue.sleeping > 0 {
            queue.coming += 1;
            drop(queue);
            self.has_task.notify_one();
        } else if queue.threads < WORKERS_LIMIT {
            let workers = self.clone();
            match std::thread::Builder::new().name("wirefs-worker".into()).spawn(|| workers.work())
            {
                Ok(_) => (queue.threads, queue.coming) = (queue.threads + 1, 1),
                Err(error) => tracing::warn!("cannot start a worker thread: {error}"),
            }
            self.counters.workers.set(queue.threads as u64);
        }
    }

    fn work(self: Arc<Self>) {
        let mut local = self.service.local();
        let (mut worked_at, mut swept_at) = (Instant::now(), Instant::now());
        let mut queue = self.queue.lock();
        queue.coming = 0;
        loop {
            if swept_at.elapsed() >= SWEEP_INTERVAL {
                drop(queue);
                self.service.sweep(&mut local);
                (swept_at, queue) = (Instant::now(), self.queue.lock());
            }
            if let Some(task) = queue.next_task() {
                self.call_worker(queue);
                let address = task.mailbox.peer.address.ip();
                worked_at = self.run(&mut local, task);
                queue = self.queue.lock();
                queue.update(address, |client| client.running -= 1);
            } else if queue.is_stopping || worked_at.elapsed() >= WORKER_LINGER {
                break;
            } else {
                queue.sleeping += 1;
                let woken = self.has_task.wait_timeout(queue, SWEEP_INTERVAL);
                queue = woken.unwrap_or_else(PoisonError::into_inner).0;
                (queue.sleeping, queue.coming) = (queue.sleeping - 1, 0);
            }
        }
        queue.clients.retain(|_, client| client.running > 0 || !client.tasks.is_empty());
        queue.threads -= 1;
        self.counters.workers.set(queue.threads as u64);
        self.worker_ended.notify_one();
        drop(queue);
    }

    /// Returns when it ended.
    fn run(self: &Arc<Self>, local: &mut S::Local, task: Task<S>) -> Instant {
        let (mailbox, mut now) = (task.mailbox, Instant::now());
        if let Some(job) = task.job {
            let finished = self.run_job(local, &mailbox, job, &mut now);
            mailbox.mail.lock().finished.extend(finished);
            mailbox.wake();
            return now;
        }
        let (started, mut finished) = (now, None);
        let (mut calls, mut bytes) = (0, 0);
        loop {
            let mut mail = mailbox.mail.lock();
            mail.finished.extend(finished.take());
            // An endless stream goes to the back of the queue now and then, as any other task.
            let job =
                (now - started < SWEEP_INTERVAL / 10).then(|| mail.brief.pop_front()).flatten();
            mail.has_worker = job.is_some() || !mail.brief.is_empty();
            let has_more = mail.has_worker;
            drop(mail);
            if job.is_none() || calls >= BRIEF_CALLS_PER_WAKE || bytes >= BRIEF_BYTES_PER_WAKE {
                (calls, bytes) = (0, 0);
                mailbox.wake();
            }
            let Some(job) = job else {
                if has_more {
                    self.submit(Task { mailbox, job: None });
                }
                return now;
            };
            (calls, bytes) = (calls + 1, bytes + job.range.len());
            finished = self.run_job(local, &mailbox, job, &mut now);
        }
    }

    /// Runs `job`, moving `now` on to when it ended. `None` means that it has no reply yet.
    fn run_job(
        self: &Arc<Self>,
        local: &mut S::Local,
        mailbox: &Arc<Mailbox<S>>,
        mut job: Job<S>,
        now: &mut Instant,
    ) -> Option<Finished> {
        if mailbox.is_closed.load(Relaxed) && S::is_abandoned(&job.progress) {
            return None;
        }
        self.counters.queue_ns.add_time(now.saturating_duration_since(job.parked_at));
        let call = Call { message: &job.buffer[job.range.clone()], peer: &mailbox.peer };
        let step =
            self.service.serve(local, &call, &mut job.reply, &mut job.progress, Patience::MayWait);
        let started = std::mem::replace(now, Instant::now());
        self.counters.worker_ns.add_time(*now - started);
        if let Step::Park(_) = step {
            self.submit_long(mailbox, Job { parked_at: *now, ..job });
            return None;
        }
        let reply = (step == Step::Reply).then_some(job.reply);
        Some(Finished {
            tag: job.tag,
            reply,
            parked_as: job.parked_as,
            call_bytes: job.buffer.len(),
        })
    }
}
