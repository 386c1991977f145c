moe: {balance_weight: 1.0e-4, bias_rate: 1.0e-3}
