//! `migctl top`.

use std::time::{Duration, Instant};

use clap::Args;
use console::{Term, colors_enabled};

use super::request::{GpuArgs, parse_duration};
use crate::model::{Fault, FaultKind};
use crate::terminal::reply::Reply;
use crate::terminal::screen::Screen;
use crate::terminal::session::Session;
use crate::terminal::view::{text, usage};

const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
/// After a measurement the driver rests at least this many times as long.
const REST_FACTOR: u32 = 4;

#[derive(Args)]
#[command(after_help = "\
Examples:
  migctl top
  migctl top --gpu 0,1 --interval 5s
  migctl top --json | jq '.instances[].sm_percent'")]
pub struct TopArgs {
    #[command(flatten)]
    only: GpuArgs,
    /// The time from one measurement to the next
    #[arg(short = 'd', long, value_name = "DURATION", default_value = "2s", value_parser = parse_interval)]
    interval: Duration,
    /// Print once, also on a terminal
    #[arg(short = '1', long)]
    once: bool,
}

fn parse_interval(text: &str) -> Result<Duration, String> {
    let interval = Some(parse_duration(text)?).filter(|interval| *interval >= SHORTEST_INTERVAL);
    interval.ok_or_else(|| format!("expected at least {}", humantime::format_duration(SHORTEST_INTERVAL)))
}

pub async fn run(session: &Session<'_>, args: TopArgs) -> Result<Reply, Fault> {
    let client = session.client().await?;
    let measure = async || client.usage().await?.narrowed(&args.only.gpus());
    let mut began = Instant::now();
    let first = measure().await?;
    let is_dumb = std::env::var_os("TERM").is_none_or(|term| term == "dumb");
    if args.once || session.json || is_dumb || !Term::stdout().is_term() {
        return Ok(Reply::new(&first, usage::heading(&first) + &usage::table(&first)).warnings(&first.warnings));
    }
    let unusable =
        |error| Fault::new(FaultKind::InvalidArgs, format!("cannot draw on this terminal: {error}; add --once"));
    let mut screen = Screen::open().map_err(unusable)?;
    let mut latest = Ok(first);
    loop {
        let (heading, table) = match &latest {
            Ok(it) => (usage::heading(it) + &usage::warnings(it), usage::table(it)),
            // A daemon that restarts, or a driver that is reloaded, will be back.
            Err(Fault { message, .. }) => (text::message_field("Problem", message), String::new()),
        };
        screen.set(&text::for_terminal(&heading, colors_enabled()), &text::for_terminal(&table, colors_enabled()));
        let took = began.elapsed();
        let next = async {
            tokio::time::sleep(args.interval.saturating_sub(took).max(took * REST_FACTOR)).await;
            (Instant::now(), measure().await)
        };
        let Some(measured) = screen.show_until(next).await else { return Ok(Reply::new(&(), "")) };
        (began, latest) = measured;
    }
}
