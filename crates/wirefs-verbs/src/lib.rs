//! libibverbs and librdmacm for wirefs, loaded at run time.
