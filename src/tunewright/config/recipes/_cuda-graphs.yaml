train: {cuda_graphs: true}
