#include "base/wire.h"

#include "support/catch.h"
#include "support/job.h"

namespace roundel::test {
namespace {

TEST_CASE("A reader returns what was written, and refuses every message that is cut short") {
  const std::string text("a\0b", 3);
  Writer writer;
  writer.put(std::int8_t{-3}).put_text(text).put_text("").put(2.5);
  const auto read = [&](std::string_view bytes) {
    Reader reader(bytes);
    EXPECT(reader.get<std::int8_t>() == -3);
    EXPECT(reader.get_text() == text);
    EXPECT(reader.get_text().empty());
    EXPECT(!reader.done());
    EXPECT(reader.get<double>() == 2.5);
    EXPECT(reader.done());
  };
  read(writer.bytes());
  const std::size_t before_last = writer.bytes().size() - sizeof(double);
  for (std::size_t size = 0; size < writer.bytes().size(); ++size) {
    if (size == before_last) continue;
    expect_error(ErrorCode::system, {"cut short"}, [&] { read(writer.bytes().substr(0, size)); });
  }
}

TEST_CASE("A reader does not trust a length") {
  const std::string bytes = Writer().put(UINT32_MAX).put(0).bytes();
  expect_error(ErrorCode::system, {"cut short"}, [&] { Reader(bytes).get_text(); });
}

}  // namespace
}  // namespace roundel::test
