#include "ops/spans.h"

namespace instep {

Tensor attend_spans(Program& program, Tensor queries, Tensor keys, Tensor values, int head_size,
                    float scale, std::span<const float> bias) {
  for (Tensor each : {queries, keys, values}) {
    require(each.rows == RowSet::tokens && each.width == queries.width,
            "queries, keys and values differ in shape");
  }
  require(head_size > 0 && queries.width % head_size == 0, "queries are not whole heads");
  const int heads = queries.width / head_size, distances = int(bias.size()) / heads;
  require(bias.empty() || (bias.size() % heads == 0 && distances % 2 == 1),
          "a relative bias needs an odd number of scores for each head");
  const Tensor out = program.new_like(queries);
  program.append({queries, keys, values, out}, SpanAttention{queries, keys, values, out, head_size,
                                                             scale, bias, (distances + 1) / 2});
  return out;
}

Tensor pool(Program& program, Tensor x, Pooling mode) {
  require(x.rows == RowSet::tokens, "pooling takes a tensor with a row for each token");
  const Tensor out = program.new_tensor(x.width, RowSet::outputs);
  program.append({x, out}, Pool{x, out, mode});
  return out;
}

Tensor look_up(Program& program, const Weight& table, Tensor indices) {
  require(!table.order, "an embedding's columns cannot be permuted");
  require(indices.width == 1, "indices are one column");
  const Tensor result = program.new_tensor(table.inputs, indices.rows);
  program.append_call({indices, result}, [=](const Context& context) {
    const Matrix in = context[indices], out = context[result];
    context.device.pool.for_each(out.rows, out.width, [&](int row) {
      const float index = *in.row(row);
      require(index >= 0 && index < table.outputs, "an index is outside its table");
      unpack_row(table, int(index), out.row(row));
    });
  });
  return result;
}

}  // namespace instep
