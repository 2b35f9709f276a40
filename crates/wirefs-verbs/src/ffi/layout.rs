//! Has the C compiler confirm every size, offset and constant in `types.rs`.

use std::io::Write;
use std::process::{Command, Stdio};

use super::{CONSTANTS, STRUCTURES};

pub struct Structure {
    pub name: &'static str,
    pub bytes: usize,
    pub is_prefix: bool,
    /// Name, offset and size.
    pub fields: &'static [(&'static str, usize, usize)],
}

fn claims() -> Vec<String> {
    let mut claims: Vec<_> =
        CONSTANTS.iter().map(|(name, value)| format!("{name} == {value}")).collect();
    for Structure { name, bytes, is_prefix, fields } in STRUCTURES {
        claims.push(format!("sizeof(struct {name}) {}= {bytes}", ["=", ">"][*is_prefix as usize]));
        for (field, offset, bytes) in fields.iter().filter(|(field, ..)| !field.starts_with('_')) {
            claims.push(format!("offsetof(struct {name}, {field}) == {offset}"));
            claims.push(format!("sizeof(((struct {name} *)0)->{field}) == {bytes}"));
        }
    }
    claims
}

#[test]
#[ignore = "needs the headers of libibverbs-dev and librdmacm-dev"]
fn agrees_with_the_headers() {
    let mut compiler = Command::new("cc");
    compiler.args(["-fsyntax-only", "-include", "rdma/rdma_cma.h", "-x", "c", "-"]);
    let mut compiler = compiler.stdin(Stdio::piped()).spawn().unwrap();
    let mut source = compiler.stdin.take().unwrap();
    for claim in claims() {
        writeln!(source, "_Static_assert({claim}, {claim:?});").unwrap();
    }
    drop(source);
    assert!(compiler.wait().unwrap().success());
}
