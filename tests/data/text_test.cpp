#include <set>

#include "halfstep/apps/data/tables/csv.h"
#include "halfstep/apps/data/text/bleu.h"
#include "halfstep/apps/data/text/pairs.h"
#include "halfstep/apps/data/text/text_file.h"
#include "halfstep/apps/data/text/token_rows.h"
#include "halfstep/tests/apps/workplace.h"

namespace test {
namespace {

using PairList = std::vector<hs::data::Pair>;

PairList pairs_in(const std::string& name, const std::string& bytes, const hs::data::PairOptions& options = {}) {
  const TemporaryFolder folder;
  write_file(folder / name, bytes);
  return hs::data::read_pairs(folder / name, options).pairs;
}

}  // namespace

TEST_CASE("the same pairs are read from every form that people save them in") {
  const auto [name, bytes] = GENERATE(table<std::string, std::string>({
      {"a.tsv", "Yes, sir\tJa; schön\nSay \"hi\"\tSag hallo\n"},
      {"a.txt", "Yes, sir\tJa; schön\rSay \"hi\"\tSag hallo"},
      {"a.tsv", "en\tde\r\n\"Yes, sir\"\tJa; schön\r\n\"Say \"\"hi\"\"\"\tSag hallo\r\n"},
      {"a.csv", "\"Yes, sir\",Ja; schön\n\"Say \"\"hi\"\"\",Sag hallo\n"},
      {"a.CSV", "\xef\xbb\xbfSOURCE;Target\r\nYes, sir;\"Ja; schön\"\r\n;\r\n\r\n\"Say \"\"hi\"\"\";Sag hallo\r\n"},
      {"a.csv", "My pairs,,\n,,\nid,Target,Source\n1,Ja; schön,\"Yes, sir\"\n2,Sag hallo,\"Say \"\"hi\"\"\"\n"},
      {"a.csv", ",English,German\n0,\"Yes, sir\",Ja; schön\n1,\"Say \"\"hi\"\"\",Sag hallo\n"},
      {"a.csv", "sep=;\nsource;target;\nYes, sir;\"Ja; schön\";\n\"Say \"\"hi\"\"\";Sag hallo;\n"},
      {"a.json", R"({"version": 1, "data": [{"en": "Yes, sir", "de": "Ja; schön"}, {"en": "NaN", "de": NaN},
           {"en": "Say \"hi\"", "de": "Sag hallo"}]})"},
      {"a.json", R"({"input": {"0": "Yes, sir", "7": "Say \"hi\""}, "output": {"7": "Sag hallo", "0": "Ja; schön"}})"},
      {"a.json", R"({"0": {"en": "Yes, sir", "de": "Ja; schön"}, "1": {"en": "Say \"hi\"", "de": "Sag hallo"}})"},
      {"a.json",
       R"({"columns": ["label", "text"], "index": [0, 1], "data": [["Ja; schön", "Yes, sir"], ["Sag hallo", "Say \"hi\""]]})"},
      {"a.json", R"({"en": ["Yes, sir", "Say \"hi\""], "de": ["Ja; schön", "Sag hallo"]})"},
      {"a.json", R"([["Yes, sir", "Ja; schön"], ["Say \"hi\"", "Sag hallo"]])"},
      {"a.tsv.gz", gzipped("Yes, sir\tJa; schön\nSay \"hi\"\tSag hallo\n")},
      {"a.jsonl",
       "{\"source\": \"Yes, sir\", \"target\": \"Ja; sch\\u00f6n\"}\r\n\r\n{\"target\": \"Sag hallo\", \"source\": "
       "\"Say \\\"hi\\\"\"}"},
      {"a.json",
       R"([{"id": "7", "translation": {"en": "Yes, sir", "de": "Ja; schön"}}, {"id": "8", "translation": {"en": "Say \"hi\"", "de": "Sag hallo"}}])"},
  }));
  INFO(bytes);
  CHECK(pairs_in(name, bytes) == PairList{{"Yes, sir", "Ja; schön"}, {"Say \"hi\"", "Sag hallo"}});
}

TEST_CASE("quoted cells hold line breaks, and columns and encodings can be named") {
  CHECK(pairs_in("a.csv", "source,target\n\"a\nb\",c\nd,e\n") == PairList{{"a\nb", "c"}, {"d", "e"}});
  CHECK(pairs_in("a.csv", "id,en,de\n1,a,b\n", {.source_column = "DE", .target_column = "2"}) == PairList{{"b", "a"}});
  CHECK(pairs_in("a.tsv", "a\tsch\xf6n\n", {.encoding = "cp1252"}) == PairList{{"a", "schön"}});
  CHECK(pairs_in("a.txt", std::string("\xff\xfex\0\t\0\xf6\0", 8), {.encoding = "utf-16"}) == PairList{{"x", "ö"}});
}

TEST_CASE("F2: a stray quote in a TSV file swallows no row") {
  CHECK(pairs_in("a.tsv", "\"Open\tAuf\nTwo\tZwei\nThree\tDrei\"\n") ==
        PairList{{"\"Open", "Auf"}, {"Two", "Zwei"}, {"Three", "Drei\""}});
}

TEST_CASE("D8: columns are chosen by what their names mean, and not by their order") {
  const PairList expected = {{"a", "7"}};
  for (const char* text :
       {"label,text\n7,a\n", "text,label\na,7\n", "summary,id,dialogue\n7,x,a\n", "question,target,source\nq,7,a\n"}) {
    CHECK(pairs_in("a.csv", text) == expected);
  }
  CHECK(pairs_in("a.jsonl", R"({"id": "x", "question": "a", "answer": 7})") == expected);
  CHECK(pairs_in("a.jsonl", R"({"id": "x", "question": "a", "answer": ["7"]})") == expected);
  CHECK(pairs_in("a.jsonl", R"({"question": "a", "answer": ["6", "7"]})", {.target_column = "answer.1"}) == expected);
  CHECK(pairs_in("a.tsv", "a\tb\nc\td\ne\tf\ng\th\nit\tes\ni\tj\n").size() == 6);
  CHECK(pairs_in("a.tsv", "answer\tAntwort\n", {.source_column = "1", .target_column = "2"}) ==
        PairList{{"answer", "Antwort"}});
  CHECK(pairs_in("a.csv", "instruction,input,output\nAdd,1 {2},3\nGreet,,Hi\n,,x\n",
                 {.source = "{{{Instruction}}}: {2}"}) == PairList{{"{Add}: 1 {2}", "3"}, {"{Greet}:", "Hi"}});
}

TEST_CASE("D8: columns that are in doubt are listed, with a first row") {
  const auto refuses = [](const std::string& name, const std::string& bytes, const std::string& seen) {
    check_error([&] { pairs_in(name, bytes); }, {seen, "--source-column"});
  };
  refuses("a.csv", "question,answer,source\nq,a,wiki\n",
          "(question, answer, source), and its first row is: q, a, wiki");
  refuses("a.json", R"([{"instruction": "a", "input": "b", "output": "c"}])", "(instruction, input, output)");
  refuses("a.jsonl", R"({"id": "x", "question": "a", "answer": ["6", "7"]})", "answer.0, answer.1");
  refuses("a.jsonl", R"({"id": "x", "en": "a", "de": 7})", "(id, en, de)");
  refuses("a.csv", "id,text\n1,a\n", "(id, text)");
  refuses("a.csv", "label,tweet\n1,a\n", "may be a header or a pair");
  std::string labelled;
  std::string numbered;
  for (int i = 0; i < 30; ++i) {
    labelled += (i % 2 == 0 ? "ham\tmessage " : "spam\tmessage ") + std::to_string(i) + '\n';
    numbered += std::to_string(i) + "\tmessage\n";
  }
  refuses("a.tsv", labelled, "looks like labels");
  refuses("a.tsv", numbered, "looks like the rows' numbers");
  check_error([] { pairs_in("a.csv", "a,b,label\n1,2,3\n", {.source = "{a} {c}"}); }, {"--source c", "(a, b, label)"});
}

TEST_CASE("D9: quotes that are far apart lose no rows") {
  std::string text;
  for (int i = 0; i < 1000; ++i) {
    text += std::string(i == 100 ? "\"" : "") + "one\teins" + (i == 400 ? "\"" : "") + (i == 700 ? "\t\n" : "\n");
  }
  CHECK(pairs_in("a.tsv", text).size() == 1000);
  std::ranges::replace(text, '\t', ',');
  check_error([&] { pairs_in("a.csv", text); }, {"a.csv:101", "301 lines", "--quotes"});
  CHECK(pairs_in("a.csv", text, {.quoted = false}).size() == 1000);
}

TEST_CASE("D10: a long JSON file on one line is read, and so is a file's last letter") {
  std::string records;
  std::string column;
  for (int i = 0; i < 50'000; ++i) {
    records += R"(,{"source": ")" + std::string(90, 'a') + R"(", "target": "b"})";
    column += ",\"" + std::to_string(i) + R"(": "a")";
  }
  CHECK(pairs_in("a.json", '[' + records.substr(1) + ']').size() == 50'000);
  CHECK(
      pairs_in("a.json", R"({"source": {)" + column.substr(1) + R"(}, "target": {)" + column.substr(1) + "}}").size() ==
      50'000);
  CHECK(pairs_in("a.tsv", "three\tba", {.encoding = "cp1258"}) == PairList{{"three", "ba"}});
  check_error([] { pairs_in("a.tsv.gz", gzipped("a\tb\n").substr(0, 20)); }, {"cut short"});
}

TEST_CASE("a bad or ambiguous table is refused, with its line or the flag that settles it") {
  const auto refuses = [](const std::string& name, const std::string& bytes, const std::vector<std::string>& parts) {
    check_error([&] { pairs_in(name, bytes); }, parts);
  };
  refuses("a.tsv", "a\tb\nc\tsch\xf6n\n", {"a.tsv:2", "--encoding"});
  refuses("a.tsv", "a\tb\nc\td\ne\nf\tg\n", {"a.tsv:3", "1 cell"});
  refuses("a.csv", "source,target\na,b\nc, d,e\n", {"a.csv:3", "3 cells"});
  refuses("a.csv", "source,target\na,\"b\nc,d\n", {"a.csv:2", "quote"});
  refuses("a.tsv", "id\ten\tde\n1\ta\tb\n", {"3 columns (id, en, de)", "--source-column"});
  refuses("a.csv", "a,b;c\nd,e;f\n", {"commas", "semicolons", "--delimiter"});
  refuses("a.jsonl", "{\"source\": \"a\", \"target\": \"b\"}\n{\"source\": \"a\"\n", {"a.jsonl:2", "JSON"});
  refuses("a.jsonl", "{\"source\": \"a\", \"target\": \"b\"}\n{\"source\": \"a\"}\n", {"a.jsonl:2", "'target'"});
  refuses("a.csv", "", {"a.csv", "no row"});
  refuses("a.xlsx", "PK", {"a.xlsx", "CSV"});
  refuses("a.tsv", "a\tb\n" + std::string(hs::data::longest_cell + 1, 'x'), {"a.tsv:2", "4 MiB"});
  refuses("a.json", std::string(100'000, '['), {"a.json", "nested more than 64"});
}

TEST_CASE("every case of csv-spectrum gives its expected cells") {
  const fs::path suite = shared_data() / "csv-spectrum";
  SKIP_WITHOUT(suite);
  for (const auto& entry : fs::directory_iterator(suite / "csvs")) {
    const fs::path& file = entry.path();
    if (file.extension() != ".csv") continue;
    const std::string text = hs::data::read_text(file);
    hs::data::RowReader reader(text, {});
    hs::data::Row header;
    REQUIRE(reader.next(header));
    Json records;
    for (hs::data::Row row; reader.next(row);) {
      records.emplace_back();
      for (std::size_t i = 0; i < row.cells.size(); ++i) records.back()[header.cells.at(i).text] = row.cells[i].text;
    }
    CHECK(records == Json::parse(read_file(suite / "json" / (file.stem() += ".json"))));
  }
}

TEST_CASE("F5: T5's vocabulary gives transformers' ids, and ids beyond it decode to nothing") {
  const fs::path file = shared_data() / "t5-spiece/spiece.model";
  SKIP_WITHOUT(file);
  const auto tokenizer = hs::data::Tokenizer::load(file);
  using Ids = std::vector<std::int64_t>;
  CHECK(tokenizer.encode("The <extra_id_0> walks in <extra_id_1> park").ids ==
        Ids{37, 32099, 10681, 16, 32098, 2447, 1});
  CHECK(tokenizer.decode({0, 37, 32127, 2447, 1}) == "The park");
  CHECK(tokenizer.encode("Öl").unknown == std::vector<std::string>{"Ö"});
}

TEST_CASE("F5: a learnt vocabulary gives its texts back, and counts what it cuts or lacks") {
  const auto tokenizer = hs::data::Tokenizer::train({"zwölf Boxkämpfer", "jagen zwölf"}, 30);
  std::vector<std::int64_t> ids = tokenizer.encode("jagen <extra_id_3> Boxkämpfer").ids;
  ids.push_back(tokenizer.size() + 27);
  CHECK(tokenizer.decode(ids) == "jagen <extra_id_3> Boxkämpfer");
  const std::vector<std::string> texts = {"z", "Q Q jagen jagen jagen jagen"};
  const hs::data::TokenRows rows(tokenizer, 2, [&](std::int64_t i) { return texts[i]; }, 5);
  CHECK(rows.losses().truncated == 1);
  CHECK(rows.losses().unknown.at("Q") == 2);
  CHECK(rows.batch(std::vector<std::int64_t>{0, 1}, -100).to_vector().back() == 1);
}

TEST_CASE("BLEU is sacreBLEU's") {
  const std::vector<std::string> references = {"Das kostet 3,50 Euro, sagt er.", "Tom's \"Hund\" ist 4-5 Jahre alt!"};
  check_close(hs::data::bleu(references, references), 100);
  check_close(hs::data::bleu({"Das kostet 3,50 Euro.", "Tom's Hund ist 4-5 Jahre alt!"}, references), 52.95472, 1e-4);
  check_close(hs::data::bleu({"Euro kostet Das er", "alt ist"}, references), 2.4083, 1e-4);
  CHECK(hs::data::bleu({"", ""}, references) == 0);
}

TEST_CASE("the sample of numbers holds out sentences that it does not train on") {
  const hs::data::PairSplits sample = hs::data::open_pairs(hs::data::pairs_sample_name);
  CHECK(sample.validation->pairs[1] ==
        hs::data::Pair{"We have seven thousand thirty-six books.", "Wir haben siebentausendsechsunddreißig Bücher."});
  std::set<std::string> sources;
  for (const auto* split : {&sample.train, &*sample.validation}) {
    for (const hs::data::Pair& pair : split->pairs) sources.insert(pair.source);
  }
  CHECK(sources.size() == 9998);
}

}  // namespace test
