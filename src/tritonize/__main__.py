from tritonize.cli import main

main()
