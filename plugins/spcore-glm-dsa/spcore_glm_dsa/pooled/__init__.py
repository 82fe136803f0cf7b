"""An indexer that scores groups of tokens, as those of GLM-5-Next and Qwen4 do.

A group is so many consecutive real tokens of a document. The rank that holds its last token fetches the others as a
halo, and lets the stock code pool them into one key. Only those keys travel further. A query attends to all tokens of
its best groups, and may add those of its own group that is not finished yet.
"""
