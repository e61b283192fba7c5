//! `dfskew`: runs SQL with `datafusion-skew`, and compares it with stock DataFusion.

fn main() -> std::process::ExitCode {
    dfskew::main(dfskew::Command::execute)
}
