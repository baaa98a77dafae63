//! Traces from real hardware, in `shared/data` beside the checkout. Each expected value is that of the folder's README, of
//! the vendor's own tables, or is worked out from the file here.

mod ascend;
mod kineto;

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use libtest_mimic::{Arguments, Trial};
use serde_json::Value;

fn data(name: &str) -> PathBuf {
    tracer_tests::repository().join("../shared/data").join(name)
}

fn gunzip(path: &Path) -> Result<Value> {
    let mut text = String::new();
    flate2::read::GzDecoder::new(std::fs::File::open(path)?).read_to_string(&mut text)?;
    Ok(serde_json::from_str(&text)?)
}

/// A test, which is given the path of the file that it needs.
macro_rules! trial {
    ($test:path, $file:literal) => {
        Trial::test(stringify!($test), || Ok($test(&data($file))?)).with_ignored_flag(!data($file).exists())
    };
}

fn main() -> ExitCode {
    let mut trials = vec![
        trial!(ascend::every_link_of_the_vendors_comes_back_at_level_0, "ascend/level0_trace_view.json.gz"),
        trial!(ascend::every_link_of_the_vendors_comes_back_at_level_1, "ascend/level1_trace_view.json.gz"),
        trial!(ascend::the_figures_are_those_of_the_vendors_tables, "ascend/level1_step_trace_time.csv"),
        trial!(ascend::the_clock_reference_is_read_from_start_info, "ascend/start_info"),
        trial!(kineto::every_nccl_kernel_gets_its_bandwidth, "kineto/a100_ddp_nccl.json.gz"),
        trial!(kineto::a_trace_that_is_cut_anywhere_yields_only_its_own_events, "kineto/two_optimizers_rank1.json.gz"),
        trial!(
            kineto::two_optimizers_are_one_step_and_missing_calls_no_mismatch,
            "kineto/two_optimizers_rank0.json.gz"
        ),
        trial!(kineto::gloos_ranges_are_its_collectives, "kineto/gloo_cpu_only.json.gz"),
        trial!(kineto::kernels_with_no_arguments_are_known_by_their_launches, "dlrm/worker0.json.gz"),
        trial!(kineto::rccls_kernels_count_and_those_that_say_nothing_get_a_warning, "rocm/mi300_resnet.json.gz"),
        trial!(kineto::the_format_of_2021_has_steps_and_their_parts, "tb_plugin/resnet50_2021.json.gz"),
    ];
    let lacks_a_file = data("").is_dir() && trials.iter().any(Trial::has_ignored_flag);
    // Rust's own harness takes several filters, and this one takes only one.
    let mut arguments: Vec<_> = std::env::args().collect();
    let count = arguments[1..].iter().take_while(|argument| !argument.starts_with('-')).count();
    let filters: Vec<_> = arguments.drain(1..1 + count).collect();
    trials.retain(|trial| filters.is_empty() || filters.iter().any(|filter| trial.name().contains(filter)));
    let conclusion = libtest_mimic::run(&Arguments::from_iter(arguments), trials);
    if lacks_a_file {
        eprintln!("error: {} is there, and lacks the file of a test that was ignored", data("").display());
        return ExitCode::FAILURE;
    }
    conclusion.exit_code()
}
