fn main() -> std::process::ExitCode {
    migd::app::migd()
}
