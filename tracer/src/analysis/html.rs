//! A report as one page that needs nothing else, and runs no script.

use super::facts::HEAT_COLUMNS;
use super::report::{Report, StepRow};
use super::text;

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
    crate::units::one_line(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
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
        format!("<div class=verdict><b>{}</b>: {}{culprits}</div>\n", finding.kind.name(), escape(&finding.summary))
    });
    if report.findings.is_empty() {
        body = format!("<div class='verdict clear'>{}</div>", escape(&text::short(report)))
            + &section("Ruled out", list(&report.ruled_out));
    }
    body += &section("Lateness by rank and time", heat_map(&report.heat));
    body += &section("Step times", step_chart(&report.steps));
    body += &each(text::tables(report, MAX_ROWS / 4), |(title, header, rows)| {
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

fn heat_map(heat: &[(String, Vec<f64>)]) -> String {
    let rows: Vec<_> = heat.chunks(heat.len().div_ceil(MAX_ROWS).max(1)).collect();
    let most = heat.iter().flat_map(|(_, row)| row).fold(1.0, |most: f64, &it| most.max(it));
    let (width, height) = ((WIDTH - MARGIN) / HEAT_COLUMNS as f64, (400.0 / rows.len() as f64).clamp(3.0, 22.0));
    let cells = each(rows.iter().enumerate(), |(row, ranks)| {
        let (y, name) = (row as f64 * height, escape(&ranks[0].0));
        let label = (row % (14.0 / height).ceil() as usize == 0)
            .then(|| format!("<text y='{:.1}'>{name}</text>", y + height / 2.0 + 5.0));
        let cells = each(0..HEAT_COLUMNS, |column| {
            let (late, who) = ranks
                .iter()
                .map(|(who, row)| (row[column], who))
                .fold((0.0, &ranks[0].0), |a, b| if b.0 > a.0 { b } else { a });
            let x = MARGIN + column as f64 * width;
            let cell = format!(
                "<rect x='{x:.1}' y='{y:.1}' width='{width:.1}' height='{:.1}' fill='#c2371f' opacity='{:.2}'>",
                height - 1.0,
                late / most
            );
            if late > 0.0 {
                format!("{cell}<title>{}: {late:.1} ms late</title></rect>", escape(who))
            } else {
                String::new()
            }
        });
        format!(
            "<rect x='{MARGIN}' y='{y:.1}' width='{}' height='{:.1}' fill='#eef1f4'/>{}{cells}",
            WIDTH - MARGIN,
            height - 1.0,
            label.unwrap_or_default()
        )
    });
    let bottom = rows.len() as f64 * height + 16.0;
    let legend = format!(
        "<text x='{MARGIN}' y='{bottom}'>From the start of the recording to its end. The darkest cell is {most:.1} ms of lateness.</text>"
    );
    if heat.is_empty() { String::new() } else { svg(bottom + 6.0, cells + &legend) }
}

fn step_chart(steps: &[StepRow]) -> String {
    const HEIGHT: f64 = 180.0;
    const PARTS: [(&str, &str); 5] = [
        ("data", "#e0a030"),
        ("forward", "#3f7fbf"),
        ("backward", "#6a55a8"),
        ("optimizer", "#2c7a4b"),
        ("other", "#b5bdc6"),
    ];
    let shown: Vec<_> = steps.iter().step_by(steps.len().div_ceil(490).max(1)).collect();
    let (most, width) =
        (shown.iter().fold(1e-9, |most: f64, it| most.max(it.time_ms)), (WIDTH - MARGIN) / shown.len().max(24) as f64);
    let bars = each(shown.iter().enumerate(), |(at, step)| {
        let (named, mut left) =
            ([step.data_wait_ms, step.forward_ms, step.backward_ms, step.optimizer_ms, f64::MAX], step.time_ms);
        each(named.into_iter().zip(PARTS), |(time, (name, colour))| {
            let time = time.min(left);
            left -= time;
            let (x, y, height) =
                (MARGIN + at as f64 * width, HEIGHT * (1.0 - (step.time_ms - left) / most), HEIGHT * time / most);
            format!(
                "<rect x='{x:.1}' y='{y:.1}' width='{:.1}' height='{height:.1}' fill='{colour}'><title>step {}: {name} {time:.1} ms</title></rect>",
                width * 0.85,
                step.step
            )
        })
    });
    let legend = each(PARTS.iter().rev().enumerate(), |(at, (name, colour))| {
        format!("<text y='{}' style='fill:{colour}'>■ {name}</text>", 50 + 18 * at)
    });
    if steps.is_empty() {
        String::new()
    } else {
        svg(HEIGHT, format!("<text y='12'>{most:.1} ms</text>{legend}{bars}"))
    }
}
