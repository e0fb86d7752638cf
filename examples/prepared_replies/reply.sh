#!/bin/sh
# Stands in for a model with three prepared replies for examples/softmax.py: a wrong one, a slow
# one and a good one. It does not read the prompt, so a run shows the loop and measures no model.
#
#   tritonize optimize examples/softmax.py --generator llm --llm-command examples/prepared_replies/reply.sh
cd "$(dirname "$0")" || exit
case "$TRITONIZE_ROUND" in
1) cat 1_wrong.md ;;
2) cat 2_slow.md ;;
*) cat 3_good.md ;;
esac
