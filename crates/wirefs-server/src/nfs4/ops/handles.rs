//! Setting, saving and reading the current file handle (RFC 8881 §18.8, §18.13 to §18.29, §18.45).

use wirefs_proto::gss::Flavor;
use wirefs_proto::nfs4::{SecinfoStyle, Status};

use crate::nfs4::compound::Compound;
use crate::nfs4::namespace::Node;
use crate::nfs4::stop::Result;

#[inline]
pub(super) fn put_handle(c: &mut Compound<'_, '_>, bytes: &[u8]) -> Result {
    let node = Node::from_bytes(bytes)?;
    match &node {
        Node::Real(file) => c.caller.on(file)?.check(file)?,
        Node::Pseudo(folder) => drop(c.caller.path_of(*folder)?),
    }
    c.move_to(node);
    Ok(())
}

pub(super) fn put_root(c: &mut Compound<'_, '_>) -> Result {
    let root = c.caller.root()?;
    enter(c, root)
}

pub(super) fn lookup(c: &mut Compound<'_, '_>, name: &[u8]) -> Result {
    let found = c.caller.lookup(c.node()?, name)?;
    enter(c, found)
}

pub(super) fn lookup_parent(c: &mut Compound<'_, '_>) -> Result {
    let parent = c.caller.parent(c.node()?)?;
    enter(c, parent)
}

/// A caller gets no handle in an export that would refuse it.
fn enter(c: &mut Compound<'_, '_>, node: Node) -> Result {
    if let Node::Real(file) = &node {
        c.caller.on(file)?;
    }
    c.move_to(node);
    Ok(())
}

pub(super) fn get_handle(c: &mut Compound<'_, '_>) -> Result {
    c.put(&c.node()?.as_bytes());
    Ok(())
}

pub(super) fn save_handle(c: &mut Compound<'_, '_>) -> Result {
    c.progress.saved = Some(c.progress.current.ok_or(Status::NoFileHandle)?);
    Ok(())
}

pub(super) fn restore_handle(c: &mut Compound<'_, '_>) -> Result {
    c.progress.current = Some(c.progress.saved.ok_or(Status::NoFileHandle)?);
    Ok(())
}

pub(super) fn secinfo(c: &mut Compound<'_, '_>, name: &[u8]) -> Result {
    let found = c.caller.lookup(c.node()?, name)?;
    put_flavors(c, found)
}

pub(super) fn secinfo_no_name(c: &mut Compound<'_, '_>, style: SecinfoStyle) -> Result {
    let node = match style {
        SecinfoStyle::Parent => c.caller.parent(c.node()?)?,
        _ => c.node()?,
    };
    put_flavors(c, node)
}

/// Asking for them uses the current handle up (§2.6.3.1.1.8).
fn put_flavors(c: &mut Compound<'_, '_>, node: Node) -> Result {
    let flavors = match node {
        Node::Real(file) => c.caller.request.flavors_of(file.export())?,
        Node::Pseudo(_) if c.caller.table().takes_kerberos() => &Flavor::ALL,
        Node::Pseudo(_) => &[Flavor::Sys][..],
    };
    let mut encoder = c.reply.encoder();
    encoder.u32(flavors.len() as u32);
    flavors.iter().for_each(|flavor| _ = encoder.put(flavor));
    c.progress.current = None;
    Ok(())
}
