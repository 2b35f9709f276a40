//! Stands between a client and a server on loopback, and can meddle with the records that pass.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;

use crate::wire::LAST_FRAGMENT;

/// Returns its port. `meddle` gets each message, and says what is sent in its place.
pub fn relay(server: u16, meddle: impl Fn(Vec<u8>) -> Vec<Vec<u8>> + Send + Sync + 'static) -> u16 {
    let (listener, meddle) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(meddle));
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let far = TcpStream::connect(("127.0.0.1", server)).unwrap();
            for (from, to) in [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)] {
                let meddle = meddle.clone();
                std::thread::spawn(move || {
                    while pass_one(&from, &to, &*meddle).is_ok() {}
                    let _ = to.shutdown(Shutdown::Both);
                });
            }
        }
    });
    port
}

fn pass_one(
    mut from: &TcpStream,
    mut to: &TcpStream,
    meddle: impl Fn(Vec<u8>) -> Vec<Vec<u8>>,
) -> std::io::Result<()> {
    let mut mark = [0; 4];
    from.read_exact(&mut mark)?;
    let mut message = vec![0; (u32::from_be_bytes(mark) & !LAST_FRAGMENT) as usize];
    from.read_exact(&mut message)?;
    meddle(message).iter().try_for_each(|message| {
        to.write_all(
            &[&(message.len() as u32 | LAST_FRAGMENT).to_be_bytes(), &message[..]].concat(),
        )
    })
}
