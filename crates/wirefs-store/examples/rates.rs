//! Measures the store's calls on their own, with no network: `rates FOLDER`.

use std::error::Error;
use std::path::Path;
use std::time::{Duration, Instant};

use wirefs_store::{
    Context, CreateMode, Handle, Identity, NewAttributes, Options, Patience, Stability, Store,
};

const FILE_BYTES: u64 = 512 << 20;
const NAMES: usize = 2000;
const RUN: Duration = Duration::from_millis(500);

fn main() -> Result<(), Box<dyn Error>> {
    let base = std::env::args_os().nth(1).ok_or("usage: rates FOLDER")?;
    let (folder, state) = (tempfile::tempdir_in(Path::new(&base))?, tempfile::tempdir()?);
    let store = Store::open(state.path())?;
    let export = store.add_export(folder.path(), None)?;
    let context = Context {
        cache: &store.cache(),
        export: &export,
        identity: &Identity::new(0, 0, &[]),
        options: Options::default(),
        patience: Patience::MayWait,
    };
    names(context)?;
    let file = context
        .create(&export.root(), b"data", CreateMode::Guarded, &NewAttributes::default())?
        .handle;
    let piece = vec![1; 1 << 20];
    for offset in (0..FILE_BYTES).step_by(piece.len()) {
        context.write(&file, offset, &piece, Stability::Unstable, false)?;
    }
    context.commit(&file)?;
    for (name, bytes, writes) in
        [("read 4 KiB", 4096, false), ("write 4 KiB", 4096, true), ("write 1 MiB", 1 << 20, true)]
    {
        for threads in [1, std::thread::available_parallelism()?.get() as u64] {
            let run = |first| transfer(&store, context, &file, (first, threads), bytes, writes);
            let calls = std::thread::scope(|scope| {
                let running: Vec<_> =
                    (0..threads).map(|first| scope.spawn(move || run(first))).collect();
                running.into_iter().flat_map(|thread| thread.join()).sum::<Result<usize, _>>()
            })?;
            report(&format!("{name}, {threads} threads"), calls, RUN);
        }
    }
    Ok(())
}

fn report(what: &str, calls: usize, took: Duration) {
    println!("{what:<28} {:>9.0} a second", calls as f64 / took.as_secs_f64());
}

fn names(context: Context<'_>) -> wirefs_store::Result<()> {
    let (root, new) = (context.export.root(), NewAttributes::default());
    let each = |what, call: &dyn Fn(&[u8]) -> wirefs_store::Result<()>| {
        let began = Instant::now();
        (0..NAMES)
            .try_for_each(|number| call(number.to_string().as_bytes()))
            .map(|()| report(what, NAMES, began.elapsed()))
    };
    each("create", &|name| context.create(&root, name, CreateMode::Guarded, &new).map(drop))?;
    each("look up", &|name| context.lookup(&root, name).map(drop))?;
    let began = Instant::now();
    context.list(&root, 0, true, &mut |_| true)?;
    report("list, with attributes", NAMES, began.elapsed());
    each("remove", &|name| context.remove(&root, name, None).map(drop))
}

/// Goes through every `stride`th piece of the file for a while, and counts its calls.
fn transfer(
    store: &Store,
    context: Context<'_>,
    file: &Handle,
    (first, stride): (u64, u64),
    bytes: usize,
    writes: bool,
) -> wirefs_store::Result<usize> {
    let context = Context { cache: &store.cache(), ..context };
    let inline = Context { patience: Patience::Inline, ..context };
    let mut memory = vec![2; bytes + 4096];
    let aligned = memory.as_ptr().align_offset(4096);
    let (buffer, began) = (&mut memory[aligned..][..bytes], Instant::now());
    let mut calls = 0;
    while calls % 16 != 0 || began.elapsed() < RUN {
        let offset = (first + calls as u64 * stride) * bytes as u64 % FILE_BYTES;
        let mut call = |context: Context<'_>| match writes {
            true => context.write(file, offset, buffer, Stability::Unstable, false).map(drop),
            false => context.read(file, offset, buffer, false).map(drop),
        };
        call(inline).or_else(|_| call(context))?;
        calls += 1;
    }
    Ok(calls)
}
