//! What is derived from real binaries, against their DWARF and against objdump.

use std::collections::HashSet;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::Result;
use serde_json::Value;
use tracer_tests::assets::{self, Arch, NCCL_NEWEST, UCC_NEWEST, nccl_versions, system, ucc_versions};
use tracer_tests::command::CommandExt;
use tracer_tests::tracer::{json, tracer};

pub fn groups(file: &Path, options: &[&str]) -> Result<Vec<Value>> {
    Ok(json(tracer(["probes", "--file"]).arg(file).args(options))?["groups"].as_array().unwrap().clone())
}

/// Holds each derived fact equal to the offset that gdb finds in the DWARF, or absent where there is no such field.
fn assert_equals_dwarf(file: &Path, derived: &Value, fields: &[(&str, &str, &str)]) -> Result<()> {
    system(&["gdb"])?;
    let mut gdb = Command::new("gdb");
    for (fact, kind, field) in fields {
        gdb.args(["-ex", &format!("printf \"{fact} %d\\n\", (long) &((struct {kind} *) 0)->{field}")]);
    }
    let output = gdb.args(["-batch", "-nx", "-ex", "echo"]).arg(file).read()?;
    assert!(output.lines().count() >= 3, "gdb found no DWARF in {}", file.display());
    for (fact, ..) in fields {
        let dwarf = output.lines().find_map(|line| line.strip_prefix(&format!("{fact} "))?.parse().ok());
        assert_eq!(derived[fact].as_u64(), dwarf, "{fact} in {}", file.display());
    }
    Ok(())
}

#[test]
fn nccl_offsets_equal_the_dwarf() -> Result<()> {
    let mut fields = ["commHash", "rank", "nRanks", "seqNumber", "endMagic", "asyncResult"]
        .map(|name| (name, "ncclComm", name))
        .to_vec();
    fields.push(("persistent", "ncclKernelPlan", "persistent"));
    let with_dwarf = nccl_versions().into_iter().filter(|version| version != NCCL_NEWEST);
    for (version, arch) in with_dwarf.map(|version| (version, Arch::X86_64)).chain([("2.27.5".into(), Arch::Aarch64)]) {
        let file = assets::nccl(&version, arch)?;
        let groups = groups(&file, &["--probes=nccl,nccl-net"])?;
        assert_equals_dwarf(&file, &groups[0]["derived"], &fields)?;
        if (&*version, arch) == ("2.27.5", Arch::X86_64) {
            let part = [("sub.channelId", "channelId"), ("sub.peer", "peer"), ("sub.transSize", "transSize")];
            assert_equals_dwarf(
                &file,
                &groups[1]["derived"],
                &part.map(|(fact, field)| (fact, "ncclProxySubArgs", field)),
            )?;
        }
    }
    Ok(())
}

#[test]
fn the_offsets_of_nccls_connections_equal_the_dwarf() -> Result<()> {
    let fields = [
        ("proxyState", "ncclComm", "proxyState"),
        ("asyncResult", "ncclComm", "asyncResult"),
        ("proxyAsyncResult", "ncclProxyState", "asyncResult"),
        ("sharedRes", "ncclComm", "sharedRes"),
        ("shared.collOpCount", "ncclSharedResources", "collOpCount"),
        ("proxy.active", "ncclProxyState", "progressState.active"),
        ("proxy.ncclNet", "ncclProxyState", "ncclNet"),
        ("args.nsubs", "ncclProxyArgs", "nsubs"),
        ("args.opCount", "ncclProxyArgs", "opCount"),
        ("args.pattern", "ncclProxyArgs", "pattern"),
        ("args.protocol", "ncclProxyArgs", "protocol"),
        ("args.state", "ncclProxyArgs", "state"),
        ("args.next", "ncclProxyArgs", "next"),
        ("args.subs[1]", "ncclProxyArgs", "subs[1]"),
        ("sub.channelId", "ncclProxySubArgs", "channelId"),
        ("sub.base", "ncclProxySubArgs", "base"),
        ("connection.transportResources", "ncclProxyConnection", "transportResources"),
        ("channels[0].ring.prev", "ncclComm", "channels[0].ring.prev"),
        ("channels[1].tree.up", "ncclComm", "channels[1].tree.up"),
        ("peer.send[1]", "ncclChannelPeer", "send[1]"),
        ("connector.transportComm", "ncclConnector", "transportComm"),
        ("connector.conn.tail", "ncclConnector", "conn.tail"),
        ("send.tpRank", "sendNetResources", "tpRank"),
        ("send.netDev", "sendNetResources", "netDev"),
        ("recv.tpRank", "recvNetResources", "tpRank"),
        ("recv.netDev", "recvNetResources", "netDev"),
    ];
    let releases =
        nccl_versions().into_iter().filter(|version| version.as_str() >= "2.21").map(|version| (version, Arch::X86_64));
    for (version, arch) in releases.chain([("2.27.5".into(), Arch::Aarch64)]) {
        let file = assets::nccl(&version, arch)?;
        let derived = &groups(&file, &["--probes=nccl"])?[0]["derived"];
        for fact in fields.map(|field| field.0).into_iter().chain(["Socket device size", "IB device size"]) {
            assert!(derived[fact].is_u64(), "{fact} is not derived of {}", file.display());
        }
        if version != NCCL_NEWEST {
            assert_equals_dwarf(&file, derived, &fields)?;
        }
    }
    Ok(())
}

#[test]
fn ucc_offsets_equal_the_dwarf() -> Result<()> {
    let fields = [
        ("task.args", "ucc_coll_task", "bargs.args"),
        ("task.team", "ucc_coll_task", "bargs.team"),
        ("task.seq_num", "ucc_coll_task", "seq_num"),
        ("team.id", "ucc_team", "id"),
        ("team.rank", "ucc_team", "rank"),
        ("team.size", "ucc_team", "size"),
        ("team.seq_num", "ucc_team", "seq_num"),
        ("team.ctx_map", "ucc_team", "ctx_map"),
    ];
    for version in ucc_versions() {
        let file = assets::ucc(&version)?.join("lib/libucc.so.1");
        assert_equals_dwarf(&file, &groups(&file, &[])?[0]["derived"], &fields)?;
    }
    Ok(())
}

#[test]
fn every_site_in_every_function_is_an_instruction_boundary() -> Result<()> {
    system(&["binutils"])?;
    for file in [assets::nccl(NCCL_NEWEST, Arch::HOST)?, assets::ucc(UCC_NEWEST)?.join("lib/libucc.so.1")] {
        let mut objdump =
            Command::new("objdump").args(["-d", "--no-show-raw-insn"]).arg(&file).stdout(Stdio::piped()).spawn()?;
        let lines = BufReader::new(objdump.stdout.take().unwrap()).lines().map_while(Result::ok);
        let starts: HashSet<_> =
            lines.filter_map(|line| u64::from_str_radix(line.split_once(":\t")?.0.trim(), 16).ok()).collect();
        assert!(objdump.wait()?.success());
        let groups = groups(&file, &["--function", "*"])?;
        let sites: Vec<_> = groups.iter().flat_map(|group| group["sites"].as_array().unwrap()).collect();
        assert!(sites.len() > 500, "only {} sites in {}", sites.len(), file.display());
        for site in sites {
            assert!(starts.contains(&site["address"].as_u64().unwrap()), "{site} in {}", file.display());
        }
    }
    Ok(())
}

#[test]
fn a_stripped_nccl_gives_the_offsets_of_its_original() -> Result<()> {
    let version = "2.27.5";
    let derived = &groups(&assets::stripped_nccl(version)?, &[])?[0]["derived"];
    let fields = ["commHash", "rank", "nRanks", "seqNumber", "endMagic"].map(|name| (name, "ncclComm", name));
    assert_equals_dwarf(&assets::nccl(version, Arch::HOST)?, derived, &fields)
}

/// RCCL 5 comes of this release, and has the same pointer where later ones have their hash.
#[test]
fn a_build_with_no_hash_gets_none_and_a_warning() -> Result<()> {
    let file = assets::nccl("2.14.3+cu11", Arch::X86_64)?;
    let group = &groups(&file, &[])?[0];
    assert!(group["derived"]["commHash"].is_null() && group["derived"]["rank"].is_u64(), "{}", group["derived"]);
    assert!(group["warnings"].to_string().contains("no hash"), "{}", group["warnings"]);
    Ok(())
}

/// The offsets are those of `Backend.hpp`: two pointers' worth of base class, then the rank, the size and an enum.
#[test]
fn a_torch_npu_with_no_setter_of_names_shows_its_groups() -> Result<()> {
    let file = assets::wheel("torch-npu", "2.9.1", Arch::Aarch64)?.join("torch_npu/lib/libtorch_npu.so");
    let groups = groups(&file, &[])?;
    let derived = &groups.iter().find(|group| group["derived"]["backend.rank_"].is_u64()).unwrap()["derived"];
    assert_eq!([&derived["backend.rank_"], &derived["pg_uid_"]], [16, 32], "{derived}");
    Ok(())
}
