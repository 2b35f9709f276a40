//! Starts and stops the loops.

use std::io;
use std::num::NonZeroUsize;
use std::rc::Rc;
use std::sync::Arc;
use std::thread::JoinHandle;

use tokio::sync::mpsc;
use tokio::task::LocalSet;
use wirefs_sys::buffer::{Budget, Pool};

use super::admission::Admissions;
use super::counters::LoopCounters;
use super::event_loop::{EventLoop, Order};
use super::service::Service;
use crate::tls::Acceptor;

/// By default each core has this for buffers, as far as an eighth of the memory goes.
const BUFFER_BYTES_PER_CORE: usize = 256 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub loops: NonZeroUsize,
    /// What all the loops' buffers may take together. Each loop has an equal part.
    pub buffer_bytes: usize,
    /// Whether the loops read and write through io_uring, where the system allows it.
    pub io_uring: bool,
}

impl Default for Settings {
    fn default() -> Self {
        let loops = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
        let system = rustix::system::sysinfo();
        let memory_bytes = system.totalram as usize * system.mem_unit as usize;
        let buffer_bytes = (loops.get() * BUFFER_BYTES_PER_CORE).min(memory_bytes / 8);
        Self { loops, buffer_bytes, io_uring: true }
    }
}

/// The way into every loop, from any thread.
pub(crate) struct Loops<S: Service> {
    orders: Vec<mpsc::UnboundedSender<Order<S>>>,
    pub admissions: Admissions,
    pub tls: Acceptor,
}

impl<S: Service> Loops<S> {
    /// Runs `task` on loop `index`, where it may `spawn_local`. A stopped loop drops it.
    pub fn run_on(&self, index: usize, task: impl FnOnce(&Rc<EventLoop<S>>) + Send + 'static) {
        let _ = self.orders[index].send(Order::Run(Box::new(task)));
    }
}

/// Running loops. Dropping this answers the calls in progress and then stops them.
pub struct Server<S: Service> {
    pub(crate) loops: Arc<Loops<S>>,
    budget: Arc<Budget>,
    threads: Vec<JoinHandle<()>>,
}

impl<S: Service> Server<S> {
    pub fn start(service: Arc<S>, settings: Settings) -> io::Result<Self> {
        let (budget, count) = (Budget::new(settings.buffer_bytes), settings.loops.get());
        let mut loops = Loops {
            orders: Vec::new(),
            admissions: Admissions::new(count),
            tls: Acceptor::default(),
        };
        let mut threads = Vec::new();
        for index in 0..count {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                // One thread does what is slow in RDMA. It stays, since `rdma resource` names it.
                .max_blocking_threads(1)
                .thread_keep_alive(std::time::Duration::MAX)
                .thread_name("wirefs-rdma")
                .build()?;
            let (sender, orders) = mpsc::unbounded_channel();
            loops.orders.push(sender);
            let (service, pool) = (service.clone(), Pool::new(budget.part(count)));
            let counters = loops.admissions.counters[index].clone();
            let home = loops.admissions.homes.of_loop(index).cloned();
            let thread = std::thread::Builder::new().name(format!("wirefs-loop-{index}"));
            threads.push(thread.spawn(move || {
                if let Some(Err(error)) = home.map(|node| node.enter()) {
                    tracing::warn!("cannot keep loop {index} on its NUMA node: {error}");
                }
                let serving = EventLoop::run(service, counters, pool, settings.io_uring, orders);
                LocalSet::new().block_on(&runtime, serving);
            })?);
        }
        Ok(Self { loops: Arc::new(loops), budget, threads })
    }

    /// Runs [`Service::sweep`] on every loop, and returns when they have done so.
    pub fn sweep(&self) {
        let (done, all_done) = std::sync::mpsc::channel::<()>();
        for index in 0..self.threads.len() {
            let done = done.clone();
            self.loops.run_on(index, move |event_loop| {
                event_loop.sweep();
                drop(done);
            });
        }
        drop(done);
        let _ = all_done.recv();
    }

    pub fn counters(&self) -> &[Arc<LoopCounters>] {
        &self.loops.admissions.counters
    }

    /// What every TCP port offers to clients that ask for TLS.
    pub fn tls(&self) -> &Acceptor {
        &self.loops.tls
    }

    pub fn budget(&self) -> &Arc<Budget> {
        &self.budget
    }
}

impl<S: Service> Drop for Server<S> {
    fn drop(&mut self) {
        for orders in &self.loops.orders {
            let _ = orders.send(Order::Drain);
        }
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}
