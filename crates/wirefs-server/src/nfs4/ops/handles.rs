//! Setting, saving and reading the current file handle (RFC 8881 §18.8, §18.13 to §18.29, §18.45).

use wirefs_proto::nfs4::{SecinfoStyle, Status};
use wirefs_proto::rpc::AUTH_SYS;

use crate::nfs4::compound::Compound;
use crate::nfs4::namespace::Node;
use crate::nfs4::stop::Result;

impl Compound<'_, '_> {
    #[inline]
    pub(super) fn put_handle(&mut self, bytes: &[u8]) -> Result {
        let node = Node::from_bytes(bytes)?;
        match &node {
            Node::Real(file) => self.caller.on(file)?.check(file)?,
            Node::Pseudo(folder) => drop(self.caller.path_of(*folder)?),
        }
        self.move_to(node);
        Ok(())
    }

    pub(super) fn put_root(&mut self) -> Result {
        let root = self.caller.root()?;
        self.enter(root)
    }

    pub(super) fn lookup(&mut self, name: &[u8]) -> Result {
        let found = self.caller.lookup(self.node()?, name)?;
        self.enter(found)
    }

    pub(super) fn lookup_parent(&mut self) -> Result {
        let parent = self.caller.parent(self.node()?)?;
        self.enter(parent)
    }

    /// A caller gets no handle in an export that would refuse it.
    fn enter(&mut self, node: Node) -> Result {
        if let Node::Real(file) = &node {
            self.caller.on(file)?;
        }
        self.move_to(node);
        Ok(())
    }

    pub(super) fn get_handle(&mut self) -> Result {
        self.put(&self.node()?.as_bytes());
        Ok(())
    }

    pub(super) fn save_handle(&mut self) -> Result {
        self.progress.saved = Some(self.progress.current.ok_or(Status::NoFileHandle)?);
        Ok(())
    }

    pub(super) fn restore_handle(&mut self) -> Result {
        self.progress.current = Some(self.progress.saved.ok_or(Status::NoFileHandle)?);
        Ok(())
    }

    pub(super) fn secinfo(&mut self, name: &[u8]) -> Result {
        self.caller.lookup(self.node()?, name)?;
        self.put_flavors();
        Ok(())
    }

    pub(super) fn secinfo_no_name(&mut self, style: SecinfoStyle) -> Result {
        let node = self.node()?;
        if style == SecinfoStyle::Parent {
            self.caller.parent(node)?;
        }
        self.put_flavors();
        Ok(())
    }

    /// Asking for them uses the current handle up (§2.6.3.1.1.8).
    fn put_flavors(&mut self) {
        self.reply.encoder().u32(1).u32(AUTH_SYS);
        self.progress.current = None;
    }
}
