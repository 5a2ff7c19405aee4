#include "halfstep/apps/train/report/html.h"

#include <fmt/format.h>

#include <algorithm>

#include "halfstep/apps/train/terminal.h"

namespace halfstep::train {
namespace {

constexpr const char* report_style = R"(
:root { color-scheme: light dark; --ink: #1d232b; --dim: #5d6875; --line: #dde2e8; --panel: #f4f6f9; --page: #fff; }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ee; --dim: #9aa5b3; --line: #343c47; --panel: #1e242c; --page: #14181e; } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--page); max-width: 1200px; margin: auto; padding: 16px; }
h1 { font-size: 24px; margin: 0; } h2 { font-size: 18px; margin: 28px 0 6px; }
p { color: var(--dim); margin: 4px 0 12px; overflow-wrap: anywhere; }
pre, .tiles div { background: var(--panel); border-radius: 6px; padding: 8px 12px; }
pre { white-space: pre-wrap; overflow-wrap: anywhere; }
.tiles { display: grid; grid-template-columns: repeat(auto-fit, minmax(130px, 1fr)); gap: 8px; color: var(--dim); }
.tiles b { display: block; font-size: 20px; color: var(--ink); }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(330px, 100%), 1fr)); gap: 20px; margin-top: 24px; }
figure { margin: 0; } figcaption span { margin-left: 12px; font-size: 13px; white-space: nowrap; }
figcaption span::before { content: "\25A0  "; }
svg text { font-size: 12px; fill: var(--dim); } svg .grid { stroke: var(--line); }
svg g { fill: currentColor; } svg g polyline, svg g path { fill: none; stroke: currentColor; stroke-width: 1.6; stroke-linejoin: round; }
.s0 { color: #2f7de1; } .s1 { color: #dd6b20; } .s2 { color: #2f9e63; } .s3 { color: #c8419b; }
.s4 { color: #8a63d2; } .s5 { color: #b8960c; } .s6 { color: #14a3b1; } .s7 { color: #8b95a1; }
.band { color: #2f9e63; } svg .band { fill: currentColor; opacity: .14; }
.scroll { overflow-x: auto; } table { border-collapse: collapse; font-size: 13px; }
th, td { text-align: left; padding: 3px 12px 3px 0; border-bottom: 1px solid var(--line); white-space: nowrap; }
.texts { width: 100%; table-layout: fixed; font-size: 14px; } .texts tr > * { white-space: normal; overflow-wrap: anywhere; vertical-align: top; }
.matrix td { text-align: center; min-width: 28px; padding: 3px; }
.matrix th { max-width: 12em; max-height: 12em; overflow: hidden; text-overflow: ellipsis; }
.matrix tr:first-child th { writing-mode: vertical-rl; text-align: right; padding: 4px 0; }
)";

}  // namespace

std::string escaped(const std::string& text) {
  std::string safe;
  for (const char c : printable(text)) {
    const bool is_markup = std::string_view("<>&\"'").find(c) != std::string_view::npos;
    safe += is_markup ? fmt::format("&#{};", static_cast<int>(c)) : std::string{c};
  }
  return safe;
}

std::string html_table(const TextRows& rows, const char* style) {
  std::string html;
  for (const auto& row : rows) {
    const char* tag = html.empty() ? "th" : "td";
    html += "<tr>";
    for (const std::string& cell : row) html += fmt::format("<{0}>{1}</{0}>", tag, escaped(cell));
    html += "</tr>\n";
  }
  return fmt::format(R"(<div class="scroll"><table class="{}">{}</table></div>)", style, html);
}

std::string html_page(const std::string& title, const std::string& subtitle, const std::string& body, bool reloads) {
  return fmt::format(R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">{0}
<title>halfstep: {1}</title><style>{2}</style></head>
<body><h1>{1}</h1><p>{3}</p>
{4}
</body></html>
)",
                     reloads ? R"(<meta http-equiv="refresh" content="15">)" : "", escaped(title), report_style,
                     subtitle, body);
}

std::string title_of(std::string measure) {
  std::ranges::replace(measure, '_', ' ');
  return measure == "bleu" ? "BLEU" : escaped(measure);
}

}  // namespace halfstep::train
