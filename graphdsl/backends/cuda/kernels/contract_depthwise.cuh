// A contraction, and the depthwise convolution that reads it, with nothing stored between them.
//
// The contraction's tile is the depthwise tile's halo, laid out as one row of pixels, for the same block
// of channels. Neighbouring blocks so repeat only the contraction's products under their shared border.

template <class Microkernel, class Hooks>
INLINE void run_contract_depthwise(const Hooks& hooks) {
  const Tile<Hooks> tile(hooks);
  const Depthwise<Hooks> depthwise(hooks, tile.outer, tile.channel_block);
  depthwise.fetch_filter();
  sum_tile<Microkernel>(hooks, tile);
  depthwise.stage([](const auto& at) {
    return Tiling<Hooks>::template total<Hooks::DepthwiseTiling::WIDTH>(at.pixel, at.place);
  });
  depthwise.slide();
}
