//! The text that sets a server or a client up: exports, nfs.conf, `-o` and URLs.

#![no_main]

use wirefs_server::config;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    config::fuzz_exports(bytes);
    config::fuzz_nfs_conf(bytes);
    let text = String::from_utf8_lossy(bytes);
    let _ = text.parse::<config::Options>();
    if let Ok(url) = text.parse::<wirefs_client::Url>() {
        let printed = url.to_string();
        assert_eq!(printed.parse::<wirefs_client::Url>().unwrap().to_string(), printed);
    }
});
