fn main() -> std::process::ExitCode {
    migd::app::node_agent()
}
