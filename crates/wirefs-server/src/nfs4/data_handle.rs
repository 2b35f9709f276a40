//! The handles in layouts, which carry all that a data server needs to know (RFC 8881 §13.9, §13.11).
//!
//! | Bytes | Field |
//! |---|---|
//! | 1 | version |
//! | 1 | 1 if the layout allows writing |
//! | 8 | the generation of the layout's striping |
//! | 8 | the grantee |
//! | 8 | a signature of all the above, and of the file's handle |
//! | up to 64 | the file's handle |

use wirefs_proto::nfs4::Status;
use wirefs_store::{Context, Handle};

use super::stop::{Result, fail};

/// Neither a pseudo folder's handle nor one of the store starts with it.
const VERSION: u8 = 0x82;
const TERMS_BYTES: usize = 18;

/// What a layout lets its holder do at the data servers.
#[derive(Clone, Copy, Debug)]
pub struct Grant {
    pub may_write: bool,
    pub generation: u64,
    pub grantee: u64,
}

impl Grant {
    #[inline]
    fn terms(self) -> [u8; TERMS_BYTES] {
        let mut terms = [VERSION; TERMS_BYTES];
        terms[1] = self.may_write.into();
        terms[2..10].copy_from_slice(&self.generation.to_le_bytes());
        terms[10..].copy_from_slice(&self.grantee.to_le_bytes());
        terms
    }

    pub fn data_handle(self, files: &Context<'_>, file: &Handle) -> Vec<u8> {
        let terms = self.terms();
        [&terms[..], &files.sign(file, &terms).to_le_bytes(), file.as_bytes()].concat()
    }
}

/// A data handle whose signature has yet to be checked.
pub struct DataHandle {
    pub file: Handle,
    grant: Grant,
    signature: u64,
}

impl DataHandle {
    #[inline]
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let &[VERSION, may_write @ (0 | 1), ref rest @ ..] = bytes else {
            return fail(Status::BadHandle);
        };
        let (numbers, file) = rest.split_first_chunk::<24>().ok_or(Status::BadHandle)?;
        let number = |index: usize| u64::from_le_bytes(numbers.as_chunks().0[index]);
        let grant = Grant { may_write: may_write == 1, generation: number(0), grantee: number(1) };
        Ok(Self { file: Handle::from_bytes(file)?, grant, signature: number(2) })
    }

    #[inline]
    pub fn verify(&self, files: &Context<'_>) -> Result<Grant> {
        files.check(&self.file)?;
        let is_genuine = files.sign(&self.file, &self.grant.terms()) == self.signature;
        if is_genuine { Ok(self.grant) } else { fail(Status::BadHandle) }
    }
}
