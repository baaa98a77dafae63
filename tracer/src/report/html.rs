//! A report as one page that needs nothing else, and runs no script.

use super::checks;
use super::json::{HeatRow, Report, State, StepRow};
use super::names::kind_name;
use super::text::{self, Table};
use crate::analysis::facts::meetings::HEAT_COLUMNS;

const STYLE: &str = "body{font:15px/1.45 system-ui,sans-serif;max-width:1100px;margin:2em auto;padding:0 1em;color:#1d232a}\
    h1{font-size:1.5em}h2{font-size:1.1em;margin-top:1.8em}table{border-collapse:collapse}\
    td,th{padding:.15em .8em;text-align:right;border-bottom:1px solid #dde2e7}td:first-child,th:first-child{text-align:left}\
    .verdict{border-left:5px solid #c2371f;background:#fbf1ee;padding:.6em 1em;margin:.6em 0;overflow-wrap:anywhere}\
    .clear{border-color:#2c7a4b;background:#eff7f2}pre{overflow:auto;font-size:13px}svg text{font-size:12px;fill:#4a545e}";
const WIDTH: f64 = 1100.0;
const MARGIN: f64 = 120.0;
/// Past this many, neighbouring ranks share a row, which shows the latest of them.
const MAX_ROWS: usize = 128;

fn escape(text: &str) -> String {
    crate::text::one_line(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

fn each<T>(items: impl IntoIterator<Item = T>, show: impl FnMut(T) -> String) -> String {
    items.into_iter().map(show).collect()
}

fn section(title: &str, body: String) -> String {
    if body.is_empty() { body } else { format!("<h2>{title}</h2>\n{body}\n") }
}

pub fn page(report: &Report) -> String {
    let list = |lines: &[String]| match each(lines, |line| format!("<li>{}</li>", escape(line))) {
        items if items.is_empty() => items,
        items => format!("<ul>{items}</ul>"),
    };
    let mut body = each(&report.findings, |finding| {
        let culprits = list(&finding.culprits.iter().take(32).map(text::culprit).collect::<Vec<_>>());
        format!("<div class=verdict><b>{}</b>: {}{culprits}</div>\n", kind_name(finding.kind), escape(&finding.summary))
    });
    if report.findings.is_empty() {
        let with = |wanted| list(&checks::listed(&report.checks, |state| state == wanted));
        let class = if with(State::Doubt).is_empty() { "verdict clear" } else { "verdict" };
        body = format!("<div class='{class}'>No finding.</div>");
        body += &section("In doubt", with(State::Doubt));
        body += &section("Ruled out", with(State::Clear));
        body += &section("Not checked", with(State::Unchecked));
    }
    body += &format!("<p>Next: {}</p>\n", escape(&report.next));
    body += &section("Lateness by rank and time", heat_map(&report.heat));
    body += &section("Step times", step_chart(&report.steps));
    body += &each(text::tables(report, MAX_ROWS / 4), |Table { title, header, rows }| {
        let rows = each(rows, |row| format!("<tr>{}", each(row, |cell| format!("<td>{}", escape(&cell)))));
        section(title, format!("<table><tr>{}{rows}</table>", each(header, |title| format!("<th>{title}"))))
    });
    let stacks = each(report.stacks.iter().take(32), |group| {
        let frames = group.frames.iter().map(|frame| escape(frame)).collect::<Vec<_>>().join("\n");
        format!(
            "<details><summary>{}: {}</summary><pre>{frames}</pre></details>",
            escape(&group.who),
            escape(&group.place)
        )
    });
    body += &(section("Where each process stood at the end", stacks) + &section("Caveats", list(&report.caveats)));
    format!(
        "<!doctype html>\n<html lang=en><meta charset=utf-8><title>tracer verdict</title>\n\
         <meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <style>{STYLE}</style>\n<h1>Verdict</h1>\n{body}</html>\n"
    )
}

fn svg(height: f64, content: String) -> String {
    format!("<svg viewBox='0 0 {WIDTH} {height}' width='100%' role=img>{content}</svg>")
}

fn heat_map(heat: &[HeatRow]) -> String {
    if heat.is_empty() {
        return String::new();
    }
    let rows: Vec<_> = heat.chunks(heat.len().div_ceil(MAX_ROWS)).collect();
    let most = heat.iter().flat_map(|row| &row.lateness_ms).copied().fold(1.0, f64::max);
    let width = (WIDTH - MARGIN) / HEAT_COLUMNS as f64;
    let pitch = (400.0 / rows.len() as f64).clamp(3.0, 22.0);
    let height = pitch - 1.0;
    let mut content = String::new();
    for (number, ranks) in rows.iter().enumerate() {
        let y = number as f64 * pitch;
        content +=
            &format!("<rect x='{MARGIN}' y='{y:.1}' width='{}' height='{height:.1}' fill='#eef1f4'/>", WIDTH - MARGIN);
        if number % (14.0 / pitch).ceil() as usize == 0 {
            content += &format!("<text y='{:.1}'>{}</text>", y + pitch / 2.0 + 5.0, escape(&ranks[0].who));
        }
        for column in 0..HEAT_COLUMNS {
            let latest = ranks.iter().rev().max_by(|a, b| a.lateness_ms[column].total_cmp(&b.lateness_ms[column]));
            let Some(latest) = latest.filter(|row| row.lateness_ms[column] > 0.0) else { continue };
            let late = latest.lateness_ms[column];
            content += &format!(
                "<rect x='{:.1}' y='{y:.1}' width='{width:.1}' height='{height:.1}' fill='#c2371f' opacity='{:.2}'>\
                 <title>{}: {late:.1} ms late</title></rect>",
                MARGIN + column as f64 * width,
                late / most,
                escape(&latest.who)
            );
        }
    }
    let bottom = rows.len() as f64 * pitch + 16.0;
    content += &format!(
        "<text x='{MARGIN}' y='{bottom}'>From the start of the recording to its end. The darkest cell is {most:.1} ms of lateness.</text>"
    );
    svg(bottom + 6.0, content)
}

fn step_chart(steps: &[StepRow]) -> String {
    const HEIGHT: f64 = 180.0;
    const MAX_BARS: usize = 490;
    const PARTS: [(&str, &str); 5] = [
        ("data", "#e0a030"),
        ("forward", "#3f7fbf"),
        ("backward", "#6a55a8"),
        ("optimizer", "#2c7a4b"),
        ("other", "#b5bdc6"),
    ];
    if steps.is_empty() {
        return String::new();
    }
    let shown: Vec<_> = steps.iter().step_by(steps.len().div_ceil(MAX_BARS)).collect();
    let most = shown.iter().map(|step| step.time_ms).fold(1e-9, f64::max);
    let pitch = (WIDTH - MARGIN) / shown.len().max(24) as f64;
    let mut content = format!("<text y='12'>{most:.1} ms</text>");
    for (line, (name, colour)) in PARTS.iter().rev().enumerate() {
        content += &format!("<text y='{}' style='fill:{colour}'>■ {name}</text>", 50 + 18 * line);
    }
    for (number, step) in shown.iter().enumerate() {
        let times = [step.data_wait_ms, step.forward_ms, step.backward_ms, step.optimizer_ms, f64::MAX];
        let mut left = step.time_ms;
        for (time, (name, colour)) in times.into_iter().zip(PARTS) {
            let time = time.min(left);
            left -= time;
            content += &format!(
                "<rect x='{:.1}' y='{:.1}' width='{:.1}' height='{:.1}' fill='{colour}'><title>step {}: {name} {time:.1} ms</title></rect>",
                MARGIN + number as f64 * pitch,
                HEIGHT * (1.0 - (step.time_ms - left) / most),
                pitch * 0.85,
                HEIGHT * time / most,
                step.step
            );
        }
    }
    svg(HEIGHT, content)
}
