fn main() -> std::process::ExitCode {
    migd::app::migctl()
}
