use tracer_tests::job::*;
fn main() -> anyhow::Result<()> {
    let a: Vec<String> = std::env::args().collect();
    let n = a[3].parse()?;
    let l = match &*a[1] {
        "nccl" => Launch::nccl(&a[2], n)?,
        "ucc" => Launch::ucc(&a[2], n)?,
        _ => Launch::mpi(n)?,
    };
    let t = std::time::Instant::now();
    let mut j = l.start()?;
    eprintln!("up {:?} {}", t.elapsed(), tracer_tests::tracer::pid_list(&j.pids()));
    for line in &a[4..] {
        let r = j.run_each(|r| {
            line.replace("%h", &(r % 2).to_string())
                .replace("%n", &((r + 1) % n).to_string())
                .replace("%p", &((r + n - 1) % n).to_string())
                .replace("%r", &r.to_string())
        })?;
        eprintln!("{line}: {:?} {:?}", t.elapsed(), r[0].iterations);
    }
    println!("{:?}", j.take_log()?[0].last());
    j.finish()?;
    eprintln!("{}", j.output());
    Ok(())
}
