# shardplan batch examples/sweep.yaml -o results.csv
models: [gpt2, bert-base]
clusters: ["h100:8", "a100-40gb:2x8"]
defaults: {batch: 256, seq: 512}
