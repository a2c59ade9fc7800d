"""Reading and writing models, in slm's own format and in other people's.

`open.open_checkpoint` makes one pass, and each step has a file:

    locate        a name              -> Location       the folder, and the file of weights in it
    containers/   that file           -> RawCheckpoint  tensors under their stored names, and what lies beside
    recognise     names and shapes    -> Family and ModelConfig (`native` reads ours, which state both)
                  (`gguf_config` and `gguf_tokenizer` read a GGUF file's metadata instead)
    weights       stored tensors      -> Weights        under our names, through the family's Layout
    tokenizer     the files around it -> Tokenizer      only when it is asked for

All that is particular to one family of models is its record in `families/`. `convert` and `export/`
use the same records in the other direction.
"""
