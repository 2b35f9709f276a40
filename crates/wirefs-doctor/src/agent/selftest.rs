//! Tries every kind of transfer against an agent, with data that is checked, and writes a report.

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use wirefs_bench::Cancel;
use wirefs_verbs::{EventChannel, Listener, memlock};

use super::echo::{Echo, TRIALS};
use super::{Agent, AgentSettings, Peer, address_toward};
use crate::host::System;
use crate::report::{Host, Transport};
use crate::{Error, Result};

/// Tests against the agent at `peer`; or with none, against one of its own at each address of this
/// host that has RDMA. Returns whether RDMA was tested and everything passed.
pub fn self_test(peer: Option<&str>, out: &mut impl Write) -> Result<bool> {
    let mut say = |line: String| writeln!(out, "{line}").map_err(Error::io("write the report"));
    let memlock = memlock::limit_bytes().map_or("none".into(), |bytes| format!("{bytes} bytes"));
    say(format!("wirefs {} self-test; memlock limit: {memlock}", env!("CARGO_PKG_VERSION")))?;
    if let Some(peer) = peer {
        return test_agent(super::resolve(peer)?[0], true, &mut say);
    }
    let mut addresses = addresses_with_rdma();
    if addresses.is_empty() {
        addresses.push(Ipv4Addr::LOCALHOST.into());
    }
    let mut has_passed = true;
    for address in addresses {
        let mut settings = AgentSettings::new(vec![address.into()]);
        (settings.listen, settings.port) = (Some(address), 0);
        let agent = Agent::start(settings, Cancel::default())?;
        has_passed &= test_agent(agent.address(), false, &mut say)?;
    }
    Ok(has_passed)
}

fn addresses_with_rdma() -> Vec<IpAddr> {
    let Ok(channel) = EventChannel::new() else { return Vec::new() };
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
    let usable = interfaces.filter(|it| !it.is_loopback() && !it.is_link_local()).map(|it| it.ip());
    usable.filter(|&address| Listener::bind(&channel, (address, 0).into(), None).is_ok()).collect()
}

fn test_agent(
    address: SocketAddr,
    is_remote: bool,
    say: &mut impl FnMut(String) -> Result<()>,
) -> Result<bool> {
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build();
    let runtime = Arc::new(runtime.map_err(Error::io("start the test's threads"))?);
    let peer = Peer::connect(address, runtime.clone()).map_err(|error| {
        let own = address_toward(address.ip()).map_or("ADDRESS".into(), |own| own.to_string());
        let remedy = format!("run `wirefs agent --allow {own}` there");
        Error::Failed(format!("no agent answers at {address}: {error}; {remedy}"))
    })?;
    let own_host = || System::this().host(address_toward(address.ip()));
    let (mut near, mut far) = (own_host(), peer.description.host.clone());
    say(format!("\nAgainst {}", address.ip()))?;
    let mut has_passed = true;
    for transport in [Transport::Tcp, Transport::Rdma] {
        let name = if transport == Transport::Tcp { "TCP " } else { "RDMA" };
        let echo = match runtime.block_on(Echo::connect(&peer, transport)) {
            Ok(echo) => echo,
            Err(error) => {
                has_passed = false;
                say(format!("  FAILED {name} connecting: {}", explain(transport, &error)))?;
                continue;
            }
        };
        for (title, trial) in TRIALS {
            let began = Instant::now();
            let outcome = runtime.block_on(echo.run(trial));
            has_passed &= outcome.is_ok();
            say(match outcome {
                Ok(calls) => {
                    format!("  ok     {name} {title}: {calls} calls in {:.1?}", began.elapsed())
                }
                Err(error) => format!("  FAILED {name} {title}: {error}"),
            })?;
        }
    }
    near.keep_growth(&own_host());
    describe("This host", &near).try_for_each(&mut *say)?;
    if is_remote {
        far.keep_growth(&peer.describe()?.host);
        describe("The agent's host", &far).try_for_each(say)?;
    }
    Ok(has_passed)
}

fn explain(transport: Transport, error: &io::Error) -> String {
    match wirefs_verbs::probe() {
        Err(absence) if transport == Transport::Rdma => absence.to_string(),
        _ => error.to_string(),
    }
}

/// Without the host's name. An agent's words are escaped, since they go to a terminal.
fn describe(title: &str, host: &Host) -> impl Iterator<Item = String> {
    let kernel = host.settings.get("kernel").map_or("", String::as_str);
    let ports = host.ports_that_matter().map(|port| {
        let text =
            |value: &Option<String>| value.as_deref().unwrap_or("-").escape_debug().to_string();
        format!(
            "  {}: {}, driver {}, firmware {}, MTU {}, {}; errors meanwhile: {:?}",
            port.name.escape_debug(),
            text(&port.rdma),
            text(&port.driver),
            text(&port.firmware),
            port.mtu.unwrap_or(0),
            if port.up { "up" } else { "down" },
            port.errors,
        )
    });
    [format!("{title}: Linux {}", kernel.escape_debug())].into_iter().chain(ports)
}
