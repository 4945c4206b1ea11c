"""mmpipe beside its peers, and beside the card's limit: python -m benchmarks.gpu --help"""
