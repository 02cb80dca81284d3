//! Whole programs: their lifetimes, their joins, and what ends a run early.

mod halts;
mod joins;
mod lifetimes;
mod logs;

use std::time::Duration;

const SECOND: Duration = Duration::from_secs(1);

#[test]
fn the_page_on_simulation_quotes_the_service_as_it_is() {
    let squeezed = |text: &str| text.split_whitespace().collect::<String>();
    let code = [include_str!("../service.rs"), include_str!("../../../examples/service.rs")];
    let (code, page) = (squeezed(&code.concat()), include_str!("../../../docs/simulation.md"));
    let quotes = Vec::from_iter(page.split("```rust,ignore").skip(1));
    assert!(!quotes.is_empty());
    for quote in quotes.iter().filter_map(|rest| rest.split("```").next()) {
        assert!(code.contains(&squeezed(quote)), "the code no longer has:{quote}");
    }
}
