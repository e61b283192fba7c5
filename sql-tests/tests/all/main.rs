//! The SQL logic tests, the tests of execution, the property tests and DataFusion's own suite.

mod copies;
mod diagnosis;
mod execution;
mod functions;
mod memory;
mod nodes;
mod planning;
mod reports;
mod reset;
mod runner;
mod scripted;
mod session;
mod timeout;
mod types;
mod upstream;
mod writes;

use std::path::Path;
use std::process::{Command, ExitCode};

use datafusion::common::Result;
use datafusion_skew_slt_runner::{Variant, run_file};
use libtest_mimic::{Arguments, Failed, Trial};

/// Unoptimised builds of DataFusion's planner need deep stacks.
const STACK_BYTES: usize = 64 << 20;

fn main() -> ExitCode {
    let mut trials = list_slt_trials();
    trials.extend(runner::list_trials());
    trials.extend(planning::list_trials());
    trials.extend(execution::list_trials());
    trials.extend(nodes::list_trials());
    trials.extend(copies::list_trials());
    trials.extend(memory::list_trials());
    trials.extend(diagnosis::list_trials());
    trials.extend(reports::list_trials());
    trials.extend(functions::list_trials());
    trials.extend(types::list_trials());
    trials.extend(reset::list_trials());
    trials.extend(writes::list_trials());
    trials.extend(writes::atomicity::list_trials());
    trials.extend(writes::order::list_trials());
    trials.push(Trial::test("property::random_queries", || run_fuzzer(&["--seeds=60"])));
    trials.push(Trial::test("property::every_type", || run_fuzzer(&["--seeds=64", "--typed"])));
    trials.push(Trial::test("property::default_thresholds", || {
        run_fuzzer(&["--seeds=4", "--queries=5", "--large"])
    }));
    trials.push(Trial::test("property::proto_round_trip", || {
        run_fuzzer(&["--seed=3000", "--seeds=15", "--round-trip"])
    }));
    trials.push(Trial::test("property::wrong_statistics", || {
        run_fuzzer(&["--seed=1000", "--seeds=20", "--scramble"])
    }));
    trials.push(Trial::test("property::tiny_memory_and_faults", || {
        run_fuzzer(&["--seed=2000", "--seeds=25", "--adverse"])
    }));
    trials.push(Trial::test("upstream", upstream::run));
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

/// Runs `future` to completion on a new runtime with large stacks. With a `thread_count` of 1,
/// scheduling is deterministic.
fn block_on<T: Send, F: Future<Output = T>>(
    thread_count: usize,
    future: impl FnOnce() -> F + Send,
) -> T {
    let mut runtime = match thread_count {
        1 => tokio::runtime::Builder::new_current_thread(),
        _ => tokio::runtime::Builder::new_multi_thread(),
    };
    let runtime = runtime
        .worker_threads(thread_count)
        .thread_stack_size(STACK_BYTES)
        .enable_all()
        .build()
        .unwrap();
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new()
            .stack_size(STACK_BYTES)
            .spawn_scoped(scope, || runtime.block_on(future()));
        thread.unwrap().join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Wraps an async test function as a test case of the harness.
fn create_trial<F: Future<Output = Result<()>>>(
    name: &str,
    test: impl FnOnce() -> F + Send + 'static,
) -> Trial {
    Trial::test(name, || Ok(block_on(2, test)?))
}

/// Defines `list_trials()`, which returns a test case for each named async function of the calling
/// module.
macro_rules! trials {
    ($($test:ident),* $(,)?) => {
        pub(crate) fn list_trials() -> Vec<libtest_mimic::Trial> {
            let module = module_path!().trim_start_matches("all::");
            vec![$($crate::create_trial(&format!("{module}::{}", stringify!($test)), $test)),*]
        }
    };
}
pub(crate) use trials;

fn list_slt_trials() -> Vec<Trial> {
    let files = Path::new(env!("CARGO_MANIFEST_DIR")).join("slt").read_dir().unwrap();
    let trials = files.map(|entry| entry.unwrap().path()).map(|file| {
        create_trial(&format!("slt::{}", file.file_stem().unwrap().display()), || async move {
            for variant in Variant::create_matrix(
                &Variant::MODES,
                &Variant::PARTITION_COUNTS,
                Variant::TINY_BATCH_SIZE,
            ) {
                let session = session::create_session(&[]).await?;
                run_file(&file, &session, variant)
                    .await
                    .map_err(|error| error.context(variant.to_string()))?;
            }
            Ok(())
        })
    });
    trials.collect()
}

/// Runs `skew-fuzz` with `arguments`, and fails with its output unless it succeeds.
fn run_fuzzer(arguments: &[&str]) -> Result<(), Failed> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_skew-fuzz"));
    let output = command.args(arguments).env("RUST_MIN_STACK", STACK_BYTES.to_string()).output()?;
    if output.status.success() {
        Ok(())
    } else {
        Err(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into())
    }
}
