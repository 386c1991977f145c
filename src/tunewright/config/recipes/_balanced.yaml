base: [_performance, _experts, _hybrid-ep]
moe: {force_balance: true}
