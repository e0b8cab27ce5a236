fn main() -> std::process::ExitCode {
    quorate::ui::cli::main()
}
