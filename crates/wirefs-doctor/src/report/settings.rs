//! A report's settings as one flat table.

use std::collections::BTreeMap;

use super::{Host, Report};
use crate::units::rate;

impl Report {
    /// Where and when it was made.
    pub(crate) fn origin(&self) -> String {
        let host = self.client().map_or("imported", |host| &host.name);
        format!("{host}, {}", self.created)
    }

    /// Every setting, under a name that does not depend on what a host or a port is called.
    pub(crate) fn settings(&self) -> BTreeMap<String, String> {
        let mut settings = BTreeMap::new();
        for (index, host) in self.hosts.iter().enumerate() {
            let role = match index {
                0 => "client".into(),
                1 => "server".into(),
                _ => format!("server{index}"),
            };
            settings.extend(host.all_settings().map(|(name, v)| (format!("{role}.{name}"), v)));
        }
        if let Some(mount) = &self.mount {
            let options = mount.options.iter().filter(|(name, _)| !name.ends_with("addr"));
            let options = options.map(|(name, value)| {
                (name.as_str(), Some(if value.is_empty() { "set".into() } else { value.clone() }))
            });
            let others = [
                ("file_system", Some(mount.file_system.clone())),
                ("read_ahead_kb", mount.read_ahead_bytes.map(|bytes| (bytes >> 10).to_string())),
                ("connections", mount.connections.map(|count| count.to_string())),
            ];
            let all = options.chain(others);
            settings
                .extend(all.filter_map(|(name, value)| Some((format!("mount.{name}"), value?))));
        }
        settings
    }
}

impl Host {
    /// With those of its ports.
    pub fn all_settings(&self) -> impl Iterator<Item = (String, String)> {
        let ports = self.ports_that_matter().enumerate().flat_map(|(index, port)| {
            let number = |value: Option<u64>| value.map(|value| value.to_string());
            let fields = [
                ("name", Some(port.name.clone())),
                ("state", Some(if port.up { "up" } else { "down" }.into())),
                ("rate", port.bytes_per_second.map(rate)),
                ("mtu", number(port.mtu)),
                ("pcie", port.pcie.map(|pcie| pcie.to_string())),
                ("numa_node", number(port.numa_node)),
                ("driver", port.driver.clone()),
                ("firmware", port.firmware.clone()),
                ("traffic_class", number(port.traffic_class)),
            ];
            let named = move |(name, value): (&str, Option<String>)| {
                Some((format!("port{}.{name}", index + 1), value?))
            };
            fields.into_iter().filter_map(named)
        });
        self.settings.clone().into_iter().chain(ports)
    }
}
